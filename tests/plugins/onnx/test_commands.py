"""The commands take an ONNX file."""

import json

import numpy as np
import pytest

from crosstie.plugins.cli.main import main
from tests.plugins.onnx.models import parsed


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path / "cache"))
    model = parsed("(float[n, 2] x, float[n, 2] z) => (float[n, 2] file) { t = Exp(x) file = Add(t, z) }")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save("x.npy", np.zeros((3, 2), np.float32))
    np.savez("rest.npz", z=np.ones((3, 2), np.float32))

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), "--device", "cpu"])
        return ended.value.code, *capsys.readouterr()

    return run


def test_run_reads_and_writes_arrays(command):
    status, out, _ = command("run m.onnx --input x.npy --input rest.npz --output out.npz")
    assert (status, out) == (0, "file: float32[3, 2] 2 2 2 2 2 2\n")
    assert np.load("out.npz")["file"].tolist() == [[2, 2]] * 3
    assert json.loads(command("run m.onnx --input x=x.npy --input z=x.npy --json")[1]) == {"file": [[1, 1]] * 3}


def test_an_output_of_a_type_that_npz_lacks_is_written_as_f32(command, tmp_path):
    model = parsed("(float[n, 2] x) => (bfloat16[n, 2] y) { t = Exp(x) y = Cast<to = 16>(t) }")
    (tmp_path / "half.onnx").write_bytes(model.SerializeToString())
    assert command("run half.onnx --input x.npy --output out.npz")[0] == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.ones((3, 2), np.float32), strict=True)


def test_bench_and_plan_make_up_the_inputs_that_they_lack(command):
    _, out, err = command("bench m.onnx --input x.npy -r 2 --json")
    assert json.loads(out)["inputs"] == {"x": [3, 2], "z": [3, 2]} and "made up: z [3, 2]" in err
    _, out, err = command("plan m.onnx --axis n=7 --json")
    assert [each["launches"] for each in json.loads(out)["programs"]] == [1] and "x [7, 2]" in err


def test_conform_tests_a_models_own_nodes(command):
    status, out, err = command("conform --model m.onnx --in-process")
    assert status == 0 and "nodes agree with the reference" in out, err


@pytest.mark.slow
def test_conform_runs_onnxs_node_tests(command):
    status, out, _ = command("conform --onnx -k test=abs -k string_concat_utf8 -k bernoulli_seed_expanded --in-process")
    assert status == 0 and "1 pass, 1 unsupported, 1 not run" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx --input x.npy", "lacks the inputs ['z']"),
        ("run m.onnx --input m.onnx", "not a .npy or .npz file"),
        ("run m.onnx --input gone.npy", "gone.npy: No such file"),
        ("run m.onnx --input x.npy --input x=x.npy", "'x' is given twice"),
        ("run m.onnx hello", "a prompt is for language models"),
        ("bench m.onnx --quant Q8_0", "--quant is for language models"),
        ("bench m.gguf --axis n=2", "--axis is only for ONNX files"),
        ("plan m.onnx --axis batch=2", "no axis called 'batch'"),
        ("plan m.onnx --axis n=2 --input x.npy", "has length 3"),
        ("plan m.onnx --axis n", "NAME=LENGTH"),
    ],
)
def test_a_mistake_names_its_cause(command, line, message):
    status, _, err = command(line)
    assert status == 1 and message in err
