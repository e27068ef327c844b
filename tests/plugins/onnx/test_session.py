"""A session takes what onnxruntime's does, compiles no more than it must, and names the cause of a mistake."""

import sys
import threading

import numpy as np
import pytest

import crosstie as ct
from tests.plugins.onnx.models import InferenceSession, one_node, onnx, parsed

from crosstie.plugins.onnx import InvalidInput, InvalidModel, Unsupported, backend, external_data  # isort: skip

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
LOOK_UP = """(int64[batch, 2] ids, float gain) => (float[batch, 8] y, int64[2] size) <float gain = {2.0}> {
    rows = Gather(table, ids)
    size = Shape(ids)
    first = Constant<value_ints = [0]>()
    rest = Constant<value_ints = [-1]>()
    batch = Gather(size, first)
    shape = Concat<axis = 0>(batch, rest)
    flat = Reshape(rows, shape)
    y = Mul(flat, gain)
}"""
IDS = np.array([[1, -1], [0, 3], [2, 2]])


def look_up():
    return parsed(LOOK_UP, table=TABLE)


@pytest.fixture
def session():
    return InferenceSession(look_up().SerializeToString(), "cpu")


def test_it_describes_and_runs_a_model_as_onnxruntime_does(session):
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("ids", "tensor(int64)", ["batch", 2])
    ]
    assert [each.name for each in session.get_outputs() + session.get_overridable_initializers()] == [
        "y",
        "size",
        "gain",
    ]
    size, y = session.run(["size", "y"], {"ids": IDS.tolist(), "gain": np.float32(3)})
    np.testing.assert_array_equal(y, TABLE[IDS].reshape(3, 8) * 3, strict=True)
    size[0] = 99
    assert session.run(["size"], {"ids": ct.asarray(IDS, ct.i64, "cpu")})[0].tolist() == [3, 2]


def test_shape_arithmetic_leaves_one_program_that_serves_all_values(session, monkeypatch):
    assert len(session.plans({"ids": IDS})) == 1
    session.run(None, {"ids": IDS})
    monkeypatch.setattr(type(session.devices[0]), "compile", None)
    np.testing.assert_array_equal(session.run(None, {"ids": IDS[::-1]})[0], TABLE[IDS[::-1]].reshape(3, 8) * 2)


def test_threads_share_a_session(session):
    wrong = []

    def work(rows):
        for _ in range(20):
            wrong.extend(
                np.argwhere(session.run(None, {"ids": IDS[:rows]})[0] != TABLE[IDS[:rows]].reshape(rows, 8) * 2)
            )
        wrong.append("done")

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (1, 2, 3, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == ["done"] * 4


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (None, {}, r"lacks the inputs \['ids'\]"),
        (None, {"ids": IDS, "mask": IDS}, "no input 'mask'"),
        (None, {"ids": IDS.astype(np.int32)}, "'ids' must be of int64, not int32"),
        (None, {"ids": [[0.5, 1]]}, "'ids' must be of int64, not float64"),
        (None, {"ids": IDS.T}, r"'ids' must have the shape \['batch', 2\], not \[2, 3\]"),
        (None, {"ids": IDS + 7}, "out of range for an axis of length 10"),
        (None, {"ids": IDS + 2**32}, "out of range for an axis of length 10"),
        (["z"], {"ids": IDS}, "'z'"),
    ],
)
def test_a_mistake_in_a_run_is_named(session, outputs, feed, message):
    with pytest.raises(InvalidInput, match=message):
        session.run(outputs, feed)


def test_a_node_that_cannot_take_its_inputs_is_named():
    model = parsed("(float[a] x, float[b] z) => (float[a] y) { [total] y = Add(x, z) }")
    with pytest.raises(InvalidInput, match=r"Add node 'total' cannot take float\[2\], float\[3\]"):
        InferenceSession(model, "reference").run(None, {"x": np.ones(2, np.float32), "z": np.ones(3, np.float32)})


def test_all_that_is_not_supported_is_listed_at_once():
    model = parsed(
        """(float[2] x, bool c) => (float[2] y) {
        a = own.Frob(x)
        b = own.Frob(a)
        d = Relu<colour = 1>(b)
        e = Pad<mode = "spiral">(d, x)
        y = If(c) <then_branch = t() => (float[2] f) { f = MaxRoiPool(e) },
            else_branch = u() => (string g) { g = Cast<to = 8>(e) }>
    }""",
        opset=13,
    )
    with pytest.raises(Unsupported) as caught:
        InferenceSession(model, "reference")
    for part in ("own.Frob in 2 nodes", "Relu with attribute colour", "mode=spiral", "MaxRoiPool", "the type string"):
        assert part in str(caught.value)
    assert not backend.is_compatible(model)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = parsed(LOOK_UP, table=TABLE).SerializeToString()
    last_opset = data.rindex(b"\x42\x07\x0a\x03own")
    for length in range(0, last_opset, 7):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(InvalidModel, match="cut.onnx .*truncated"):
            InferenceSession(tmp_path / "cut.onnx", "reference")
    with pytest.raises(InvalidModel, match="absent.onnx: No such file"):
        InferenceSession(tmp_path / "absent.onnx")


@pytest.fixture
def with_external_data(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(look_up(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    return folder / "m.onnx"


def test_external_data_is_read_from_beside_the_model_and_through_the_hubs_links(with_external_data, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(with_external_data.with_name(name))
    for path in (with_external_data, snapshot / "m.onnx"):
        np.testing.assert_array_equal(
            InferenceSession(path, "cpu").run(["y"], {"ids": IDS})[0], TABLE[IDS].reshape(3, 8) * 2
        )


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../m.data", "outside"),
        ("ABSOLUTE", "outside"),
        ("link", "outside"),
        ("gone", "missing"),
        ("short", "truncated"),
    ],
)
def test_external_data_that_is_elsewhere_or_short_is_refused(with_external_data, tmp_path, location, message):
    data, model = (
        with_external_data.with_name("m.data").read_bytes(),
        onnx.load(with_external_data, load_external_data=False),
    )
    (tmp_path / "m.data").write_bytes(data)
    with_external_data.with_name("short").write_bytes(data[:-1])
    with_external_data.with_name("link").symlink_to(tmp_path / "m.data")
    model.graph.initializer[-1].external_data[0].value = location.replace("ABSOLUTE", str(tmp_path / "m.data"))
    with_external_data.write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModel, match=f"(?=.*'table').*{message}"):
        InferenceSession(with_external_data, "reference")
    with pytest.raises(InvalidModel, match="as a path"):
        InferenceSession(model.SerializeToString(), "reference")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows deletes no open file")
@pytest.mark.parametrize("open_files", [0, 1])
def test_a_session_keeps_its_weights_when_their_file_is_replaced(with_external_data, monkeypatch, open_files):
    monkeypatch.setattr(external_data, "MAX_OPEN_FILES", open_files)
    session, data = InferenceSession(with_external_data, "reference"), with_external_data.with_name("m.data")
    data.unlink()
    data.write_bytes(bytes(TABLE.nbytes))
    np.testing.assert_array_equal(session.run(["y"], {"ids": IDS})[0], TABLE[IDS].reshape(3, 8) * 2)


def test_external_data_that_is_written_to_under_a_session_is_an_error(with_external_data):
    session = InferenceSession(with_external_data, "reference")
    with_external_data.with_name("m.data").write_bytes(bytes(TABLE.nbytes + 4))
    with pytest.raises(InvalidModel, match="m.data has been written to"):
        session.run(None, {"ids": IDS})


def test_the_files_of_a_model_include_those_of_its_subgraphs(tmp_path):
    model = parsed(
        """(bool c) => (float[1] y) {
        y = If(c) <then_branch = t() => (float[1] a) { a = Neg(outer) },
            else_branch = e() => (float[1] b) { b = Neg(inner) }>
    }""",
        outer=TABLE,
    )
    model.graph.node[0].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(TABLE, "inner"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    assert external_data.locations(onnx.load(tmp_path / "m.onnx", load_external_data=False)) == {"outer", "inner"}


def test_lists_take_the_inputs_type_or_say_why_not():
    session = InferenceSession(parsed("(uint8[n] x) => (uint8[n] y) { y = Identity(x) }"), "reference")
    np.testing.assert_array_equal(session.run(None, {"x": [1, 255]})[0], np.uint8([1, 255]), strict=True)
    for feed in ({"x": [256]}, {"x": [-1]}, {"x": [0.5]}, {"x": [[1], [1, 2]]}, [np.uint8([1])]):
        with pytest.raises(InvalidInput, match="'x'"):
            session.run(None, feed)


def test_random_numbers_are_new_on_each_run_and_repeat_only_with_a_seed():
    def draws(**attributes):
        model, feed = one_node("RandomNormalLike", [np.zeros(4000, np.float32)], scale=2.0, **attributes)
        session = InferenceSession(model, "cpu")
        return np.array([session.run(None, feed)[0] for _ in range(2)])

    found = np.concatenate([draws(), draws(), draws(seed=5.0)])
    assert abs(np.cov(found) - 4 * np.eye(6)).max() < 0.4
    np.testing.assert_array_equal(draws(seed=5.0), found[4:])


def test_providers_and_options_are_applied_or_refused():
    session = InferenceSession(look_up(), providers=["TensorrtExecutionProvider", "CPUExecutionProvider"])
    assert session.devices == ct.find_devices("cpu")
    with pytest.raises(ct.DeviceUnavailable, match="Tensorrt"):
        InferenceSession(look_up(), providers=["TensorrtExecutionProvider"])
    with pytest.raises(ct.Error, match="give device= or providers="):
        InferenceSession(look_up(), object())
    with pytest.raises(ct.PlanError, match="no rule"):
        InferenceSession(look_up(), "cpu", rules_off=["nonsense"])


def test_the_backend_interface():
    assert backend.supports_device("CPU") and not backend.supports_device("abacus:9")
    assert (
        backend.prepare(look_up()).run(IDS)["size"].tolist()
        == backend.run_model(look_up(), [IDS])[1].tolist()
        == [3, 2]
    )
    assert backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.int8([3])])[0].tolist() == [-3]


def test_what_onnxruntime_saves_for_itself_is_refused_with_a_remedy(tmp_path):
    peer = pytest.importorskip("onnxruntime")
    options = peer.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    peer.InferenceSession(parsed("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString(), options)
    with pytest.raises(InvalidModel, match="give the .onnx file"):
        InferenceSession(tmp_path / "model.ort", "reference")
    with pytest.raises(Unsupported, match="ReorderInput.*ORT_ENABLE_EXTENDED"):
        InferenceSession(parsed("(float[2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }"), "reference")


def test_an_empty_batch_is_split_into_heads():
    model = parsed("(float[b, 5, 8] x, int64[4] shape) => (y) { y = Reshape<allowzero = 1>(x, shape) }")
    (y,) = InferenceSession(model, "cpu").run(None, {"x": np.zeros((0, 5, 8), np.float32), "shape": [0, 5, -1, 4]})
    assert y.shape == (0, 5, 2, 4)
    model = parsed("(float[n] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    with pytest.raises(InvalidInput, match="an axis that the input lacks"):
        InferenceSession(model, "cpu").run(None, {"x": [], "shape": [1, 0]})


def test_an_output_that_the_host_computes_is_in_row_major_order():
    model = parsed("() => (y) { y = Transpose(places) }", places=IDS)
    assert InferenceSession(model, "cpu").run(None, {})[0].flags.c_contiguous
