import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTS = {
    "array_program.py": ["1 split", "sum to 4.000"],
    "custom_op.py": ["runs it as ['map [", "capping:0 runs it as ['soft_cap [one_pass]']"],
    "fusion_rule.py": ["with the rule: ['softmax']", "without the rule: ['map', 'softmax']"],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(script, monkeypatch):
    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert all(line in printed for line in PRINTS[script.name]), printed
