"""Every public function says what it does, with an example that works."""

import doctest
import inspect
import re

import numpy as np
import pytest

import crosstie as ct
import crosstie.array_api as xp

NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
FUNCTIONS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("ct", ct), ("xp", xp), ("xp.linalg", xp.linalg))
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


class ToThreeDigits(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        texts = ["".join(NUMBER.sub("#", text).split()) for text in (want, got)]
        if texts[0] != texts[1]:
            return False
        pairs = zip(NUMBER.findall(want), NUMBER.findall(got), strict=True)
        return all(abs(float(a) - float(b)) <= (6e-4 if "." in a else 0) for a, b in pairs)


def test_each_has_a_docstring_with_an_example():
    assert [
        name for name, function in FUNCTIONS.items() if not re.match(r"(?s)\S.*\n\s*>>> ", function.__doc__ or "")
    ] == []


@pytest.mark.slow
def test_the_examples_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(ToThreeDigits(), verbose=False), []
    for text, name in {function.__doc__: name for name, function in FUNCTIONS.items()}.items():
        runner.run(
            doctest.DocTestParser().get_doctest(text, {"ct": ct, "xp": xp, "np": np}, name, None, 0), out=report.append
        )
    assert runner.tries > len(ct.__all__) // 2 and not report, "".join(report)
