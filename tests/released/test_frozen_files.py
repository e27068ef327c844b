import gzip
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from crosstie.core.contract import certificates
from crosstie.plugins.architectures import tiny
from crosstie.plugins.generation import load

FROZEN = Path(__file__).parent / "frozen"
CERTIFICATES = sorted(FROZEN.glob("certificates/*.json.gz"))
PRINTS = {
    "array_program.py": ["1 split", "sum to 4.000"],
    "custom_op.py": ["runs it as ['map [", "capping:0 runs it as ['soft_cap [one_pass]']"],
    "fusion_rule.py": ["with the rule: ['softmax']", "without the rule: ['map', 'softmax']"],
}
I64_PROGRAM = """
import numpy as np
import crosstie as ct

a, b = np.random.default_rng(0).integers(-2**62, 2**62, (2, 8, 8))
b >>= 20

def arithmetic(a, b):
    return a * b - 3, a // b, a % b, a >> 33, a < b, ct.gather(a, [7, 0]), a.astype("float32")

run, arrays = ct.jit(arithmetic, "abacus", strict=True), [ct.asarray(x, "int64", device="abacus") for x in (a, b)]
expected = a * b - 3, a // b, a % b, a >> 33, a < b, a[[7, 0]], a.astype("float32")
for found, wanted in zip(run(*arrays), expected, strict=True):
    np.testing.assert_array_equal(np.asarray(found), wanted, strict=True)
print(run.plan(*arrays).explain())
"""


def python(*arguments, environment=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def as_if_installed(package, sources, folder):
    """An environment that finds the package's entry points, with a cache of its own and the check at first use."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["crosstie"].items()
    metadata = folder / f"{module}-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text(f"[crosstie]\n{name} = {module}\n")
    path = os.pathsep.join([str(folder), str(sources), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "CROSSTIE_CACHE": str(folder / "cache"), "CROSSTIE_CHECK": "1"}


@pytest.fixture
def with_abacus(tmp_path):
    return as_if_installed(FROZEN / "abacus", FROZEN / "abacus/src", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("script", PRINTS)
def test_an_example_runs(script, monkeypatch):
    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)
    printed = python(FROZEN / "examples" / script)
    assert all(line in printed for line in PRINTS[script]), printed


@pytest.mark.slow
def test_the_outside_architecture_generates(tmp_path):
    package = FROZEN / "examples/outside_architecture"
    environment = as_if_installed(package, package, tmp_path)
    sizes = tiny.Sizes(layers=3)  # too few to reach a layer that differs from Llama's
    parts = tiny.tiny_settings("llama", sizes, 0), tiny.random_tensors("llama", sizes, 0, np.random.default_rng(0))
    llama, outside = (tiny.write_gguf(tmp_path / name, name, *parts, "F32") for name in ("llama", "smollm3"))
    command = (
        "run",
        outside,
        "--ids",
        "1,2,3",
        "-n",
        8,
        "--temp",
        0,
        "--ignore-eos",
        "--device",
        "reference",
        "--json",
    )
    ids = json.loads(python("-m", "crosstie", *command, environment=environment))["ids"]
    assert ids == load(llama, "reference").generate([1, 2, 3], 8, ignore_eos=True).ids


@pytest.mark.parametrize("path", CERTIFICATES, ids=lambda path: path.name[:30])
def test_a_certificate_opens_whole(path):
    text = gzip.decompress(path.read_bytes())
    record, certificate = json.loads(text), certificates.loads(text)
    outcomes = {case: result.outcome for case, result in certificate.results.items()}
    assert outcomes == {result["case"]: result["outcome"] for result in record["results"]}
    assert [entry.tags for entry in certificate.disabled] == [entry["tags"] for entry in record["disabled"]]
    assert certificate.identity.backend == record["identity"]["backend"]
    assert certificates.loads(certificates.dumps(certificate)) == certificate


def test_the_scaffold_does_i64_arithmetic(with_abacus):
    assert "in emulated types" in python("-c", I64_PROGRAM, environment=with_abacus)


@pytest.mark.slow
def test_the_scaffold_passes_the_suite(with_abacus):
    whole = os.environ.get("CROSSTIE_WHOLE") == "1"
    python("-m", "crosstie", "conform", "--device", "abacus", *([] if whole else ["--quick"]), environment=with_abacus)
    (stored,) = Path(with_abacus["CROSSTIE_CACHE"]).glob("certificates/abacus-*/*.json")
    certificate = certificates.read(stored)
    assert not certificate.disabled and certificate.counts["pass"] > (2000 if whole else 250)
