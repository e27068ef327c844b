"""The package as users get it: built, installed in a clean environment, and run away from the checkout."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from crosstie.plugins.architectures import tiny
from crosstie.plugins.generation import load

ROOT = Path(__file__).parents[1]
CASE = json.loads((ROOT / "tests/data/smollm2-135m-greedy.json").read_text())["cases"][0]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPORT_EVERYTHING = """
import importlib, pkgutil, crosstie
for module in pkgutil.walk_packages(crosstie.__path__, "crosstie.", onerror=lambda name: None):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert not error.name.startswith("crosstie"), error
    except crosstie.DeviceUnavailable as error:
        assert "install" in str(error), error
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="uv is not installed")]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, *sources):
    run("uv", "venv", "-q", "environment", cwd=folder)
    run("uv", "pip", "install", "-q", "--python", "environment", *sources, cwd=folder)
    return folder / "environment/bin"


def check_the_main_job(programs):
    ids = ",".join(map(str, CASE["prompt_ids"]))
    reply = run(programs / "crosstie", "run", MODEL, "--ids", ids, "-n", "8", "--temp", "0", "--json", cwd=programs)
    assert json.loads(reply)["ids"] == CASE["greedy_ids"][:8]


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("uv", "build", "-q", "--out-dir", folder, ROOT, cwd=folder)
    return install(folder, *folder.glob("*.whl"), ROOT / "examples/outside_architecture")


def test_a_wheel_built_from_the_source_archive_runs_a_model(from_wheel):
    run(from_wheel / "python", "-c", IMPORT_EVERYTHING, cwd=from_wheel)
    check_the_main_job(from_wheel)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_git_runs_a_model(tmp_path):
    check_the_main_job(install(tmp_path, f"git+{ROOT.as_uri()}"))


@pytest.mark.parametrize(("layers", "same_as_llama"), [(3, True), (4, False)])
def test_an_outside_package_adds_an_architecture(from_wheel, tmp_path, layers, same_as_llama):
    sizes = tiny.Sizes(layers=layers)
    parts = tiny.tiny_settings("llama", sizes, 0), tiny.random_tensors("llama", sizes, 0, np.random.default_rng(0))
    llama, outside = (tiny.write_gguf(tmp_path / name, name, *parts, "F32") for name in ("llama", "smollm3"))
    command = ("run", outside, "--ids", "1,2,3,4,5", "-n", "24", "--temp", "0", "--ignore-eos", "--json")
    ids = json.loads(run(from_wheel / "crosstie", *command, cwd=tmp_path))["ids"]
    assert (ids == load(llama).generate([1, 2, 3, 4, 5], 24, ignore_eos=True).ids) == same_as_llama
