"""pytest, with the emulator as device `cuda`: python -m tests.backends.cuda.emulator ARGUMENTS"""

import sys

import pytest

from tests.backends.cuda.emulator import Driver

Driver().install()
sys.exit(pytest.main(sys.argv[1:]))
