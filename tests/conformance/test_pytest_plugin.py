import subprocess
import sys

import pytest


@pytest.mark.slow
def test_one_line_in_an_outside_repository(planted, tmp_path):
    planted("cumsum_takes_strides_as_unsigned")
    (tmp_path / "test_it.py").write_text(
        'from crosstie.conformance.pytest_plugin import suite; test_conformance = suite("planted", quick=True)\n'
        'test_absent = suite("absent", required=False)\n'
    )
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cumsum/ or absent", "test_it.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 5 passed, 1 skipped" in done.stdout
    assert "repeat: crosstie conform --device planted:0 --case cumsum/layout=reversed" in done.stdout
