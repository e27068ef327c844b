import ast
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import crosstie as ct
from crosstie import backends
from crosstie.conformance.kit.command import Kind, write_package
from crosstie.core.contract import certificates
from crosstie.plugins.architectures.tiny import write_tiny
from tests.support.effort import WHOLE

ROOT = Path(__file__).parents[3]


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout + done.stderr * bool(status)


def as_if_installed(package):
    """An environment in which the package's entry points are found."""
    ((name, module),) = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"][
        "crosstie"
    ].items()
    metadata = package / "src" / f"{module}-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text(f"[crosstie]\n{name} = {module}\n")
    return os.environ | {"PYTHONPATH": str(package / "src"), "CROSSTIE_CACHE": str(package / "cache")}


def tutorial_edits(name):
    """The file, language and text of each block of code in the tutorial that follows the name of a package's file."""
    tutorial = (ROOT / "docs/writing-a-backend.md").read_text()
    return re.findall(rf"`(src/crosstie_{name}/\S+)`:\n\n```(\w+)\n(.*?)```", tutorial, re.S)


def apply(package, file, language, text):
    path = package / file
    for hunk in text.split("@@\n") if language == "diff" else ():
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert path.read_text().count(old) == 1, old
        path.write_text(path.read_text().replace(old, new))
    if language != "diff":
        path.write_text(text)


def test_the_package_is_short_public_and_passes_its_own_test(tmp_path):
    assert "--device my-chip" in run(sys.executable, "-m", "crosstie", "new-backend", "My-Chip", cwd=tmp_path)
    (package,) = tmp_path.iterdir()
    sources = [path.read_text() for path in package.glob("src/crosstie_my_chip/*.py")]
    assert 100 < sum(len(text.splitlines()) for text in sources) < 165
    for node in (node for text in sources for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("crosstie."):
            assert node.module == "crosstie.backends"
            assert {alias.name for alias in node.names} <= set(backends.__all__)
    assert "1 passed" in run(
        sys.executable, "-m", "pytest", "tests/test_device.py", cwd=package, env=as_if_installed(package)
    )


@pytest.mark.parametrize(
    "name", ["", "9lives", "../up", "a b", "a--b", "a\n", "x" * 33, "naïve", "cpu", "Reference", "cli"]
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    with pytest.raises(ct.Error, match="cannot name a backend|already called"):
        write_package(name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_fills_an_empty_folder_but_replaces_nothing(tmp_path):
    (tmp_path / "abacus").mkdir()
    readme = write_package("abacus", tmp_path) / "README.md"
    readme.write_text("mine")
    with pytest.raises(ct.Error, match="already exists"):
        write_package("abacus", tmp_path)
    assert readme.read_text() == "mine"


def test_the_reference_names_every_part_of_the_contract():
    words = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/contract.md").read_text()))))
    records = (backends.Backend, backends.DeviceInfo, backends.Capabilities, backends.Partition)
    names = {field.name for record in records for field in dataclasses.fields(record)}
    names |= {name for base in (backends.Device, backends.Executable) for name in vars(base) if name[0] != "_"}
    names |= {*backends.__all__, *backends.ops.__all__} - {"PRIMITIVES", "LinearParts"}
    assert not names - words


@pytest.mark.slow
def test_the_tutorial_works_as_written(tmp_path):
    package = write_package("abacus", tmp_path)
    environment = as_if_installed(package)

    def conform(status):
        command = (sys.executable, "-m", "crosstie")
        run(
            *command,
            "conform",
            "--device",
            "abacus",
            "--match",
            "linear",
            "--match",
            "cached_attention",
            "--quick",
            status=status,
            env=environment,
        )
        report = json.loads(run(*command, "matrix", "--json", env=environment))
        return {feature["name"]: feature["cells"][0] for feature in report["features"]}

    *lessons, fault = tutorial_edits("abacus")
    assert len(lessons) == 4
    for edit in lessons:
        apply(package, *edit)
    cells = conform(0)
    linear = cells["linear Q4_K"]
    assert (linear["status"], [limit["tags"] for limit in linear["limits"]]) == ("partial", [["weights:view"]])
    assert cells["cached_attention"]["status"] == "native" and linear["counts"].keys() == {"pass"}
    apply(package, *fault)
    cells = conform(1)
    assert cells["linear Q4_K"] == linear
    assert cells["cached_attention"]["failures"]
    assert all("window" in failure["case"] for failure in cells["cached_attention"]["failures"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv") and not os.environ.get("CI"), reason="it needs uv")
def test_in_a_clean_environment_it_installs_passes_the_suite_and_runs_a_model(tmp_path):
    python, command = (tmp_path / "environment/bin" / name for name in ("python", "crosstie"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    clean = {"cwd": tmp_path, "env": environment | {"CROSSTIE_CACHE": str(tmp_path / "cache"), "CROSSTIE_CHECK": "1"}}
    run("uv", "venv", "--python", sys.executable, "environment", **clean)
    run("uv", "pip", "install", "--python", python, ROOT, **clean)
    run(command, "new-backend", "abacus", **clean)
    run("uv", "pip", "install", "--python", python, "./abacus[test]", **clean)
    part = () if WHOLE else ("-k", "function/ or sequence_ or hostile or tiny_model")
    summary = run(python, "-m", "pytest", "-q", "abacus", *part, **clean).splitlines()[-1]
    assert int(re.match(r"(\d+) passed", summary)[1]) > (4000 if WHOLE else 400)
    model = write_tiny(tmp_path / "tiny.gguf", "qwen35", "Q4_0")
    generate = (command, "run", model, "--ids", "1,2,3", "-n", 8, "--temp", 0, "--ignore-eos", "--strict", "--json")
    found, expected = (json.loads(run(*generate, "--device", name, **clean))["ids"] for name in ("abacus", "reference"))
    assert len(found) == 8 and found == expected


def files_of(package):
    paths = (path for path in package.rglob("*.*") if path.suffix in (".py", ".kernel", ".toml"))
    return {path.relative_to(package): path.read_text() for path in paths}


def test_the_example_is_what_the_tutorial_makes(tmp_path):
    package = write_package("sliderule", tmp_path, Kind.KERNELS)
    for edit in tutorial_edits("sliderule"):
        apply(package, *edit)
    assert files_of(package) == files_of(ROOT / "examples/sliderule")
    assert sum(len(text.splitlines()) for text in files_of(package / "src").values()) <= 400


def passes_the_suite_and_runs_a_model(package, *cases):
    """The certificate of a part of the suite, and of these cases."""
    environment, command = as_if_installed(package), (sys.executable, "-m", "crosstie")
    conform = (*command, "conform", "--device", package.name, "-j", 1, "--out", package / "certificate.json")
    run(*conform, *(() if WHOLE else ("--quick", "--shard", "1/20")), env=environment)
    if cases:
        run(*conform, *(f"--case={case}" for case in cases), env=environment)
    model = write_tiny(package / "tiny.gguf", "llama", "Q4_0")
    generate = (*command, "run", model, "--ids", "1,2,3", "-n", 4, "--temp", 0, "--strict", "--no-check", "--json")
    found, expected = (
        json.loads(run(*generate, "--device", name, env=environment)) for name in (package.name, "reference")
    )
    assert found["ids"] == expected["ids"]
    certificate = certificates.read(package / "certificate.json")
    assert certificate.counts["pass"] > 20 and not certificate.disabled
    return certificate


@pytest.mark.slow
def test_the_graph_kind_passes_the_suite_and_runs_a_model(tmp_path):
    package = write_package("abacus", tmp_path, Kind.GRAPH)
    assert sum(len(path.read_text().splitlines()) for path in package.glob("src/*/*.py")) < 200
    passes_the_suite_and_runs_a_model(package)


@pytest.mark.slow
def test_the_example_passes_the_suite_with_its_own_kernel_and_runs_a_model(tmp_path):
    opencl = [each.device for each in ct.devices() if each.device and each.device.backend == "opencl"]
    if not opencl or not all(each.info.software for each in opencl):
        pytest.skip("it needs an OpenCL driver for the processor, and no other")
    cases = (
        "product_with_epilogue/n=64,k=64",
        "product_with_epilogue/form=halves,m=64,n=64,k=64",
        "matmul_speed/size=48",
    )
    package = shutil.copytree(ROOT / "examples/sliderule", tmp_path / "sliderule")
    results = passes_the_suite_and_runs_a_model(package, *cases).results
    assert all(any("kernel:blocks" in check.tags for check in results[case].checks) for case in cases)
