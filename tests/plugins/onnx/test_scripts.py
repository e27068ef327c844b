"""Scripts for onnxruntime run with their import changed, and no setting of theirs is lost without a word."""

import numpy as np
import pytest

import crosstie as ct
from tests.plugins.onnx.models import parsed
from tests.support.devices import on_devices

import crosstie.plugins.onnx as ort  # isort: skip

MODEL = parsed(
    "(float[2, 2] x) => (float[2, 2] twice, float[2, 2] turned) { twice = Add(x, x) turned = Transpose(x) }"
).SerializeToString()
X = np.float32([[1, 2], [3, 4]])
CPU = ["CPUExecutionProvider"]


def usual_script(library):
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = library.ExecutionMode.ORT_SEQUENTIAL
    session, x = library.InferenceSession(MODEL, options, CPU), X.copy()
    value, into = (
        library.OrtValue.ortvalue_from_numpy(x),
        library.OrtValue.ortvalue_from_shape_and_type([2, 2], x.dtype),
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("turned")
    binding.bind_ortvalue_output("twice", into)
    x += 1
    session.run_with_iobinding(binding)
    arrays = [
        *session.run(None, {"x": value}, library.RunOptions()),
        session.run_with_ort_values(["twice"], {"x": value})[0].numpy(),
        *binding.copy_outputs_to_cpu(),
        into.numpy(),
    ]
    described = value.shape(), value.data_type(), value.device_name(), session.get_modelmeta().graph_description
    return session.get_providers(), described, [each.tolist() for each in arrays]


@pytest.mark.filterwarnings("error")
def test_a_usual_script_gives_what_it_gives_with_onnxruntime():
    assert usual_script(ort) == usual_script(pytest.importorskip("onnxruntime"))


def test_providers_choose_the_device():
    absent = ("TensorrtExecutionProvider", {"trt_fp16_enable": True})
    session = ort.InferenceSession(MODEL, providers=[absent, (*CPU, {"device_id": 0})])
    assert session.get_providers() == CPU
    session.set_providers(["ReferenceExecutionProvider"])
    assert session.devices == ct.find_devices("reference")
    assert ort.InferenceSession(MODEL, providers=ort.get_available_providers()).devices == ct.find_devices()
    for settings, message in (({"device_id": 7}, "cpu:7"), ({"gpu_mem_limit": 1}, "gpu_mem_limit")):
        with pytest.raises(ct.DeviceUnavailable, match=message):
            ort.InferenceSession(MODEL, providers=CPU, provider_options=[settings])
    with pytest.raises(ort.OnnxError, match="not both"):
        ort.InferenceSession(MODEL, "reference", providers=CPU)


def test_a_setting_without_effect_is_reported_at_the_scripts_line():
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, run_options.log_severity_level = 2, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with pytest.warns(ort.UnusedSetting) as caught:
        providers = [(*CPU, {"arena_extend_strategy": "kSameAsRequested"})]
        ort.InferenceSession(MODEL, sess_options=options, providers=providers).run(None, {"x": X}, run_options)
    for each, part in zip(caught, ["CROSSTIE_THREADS", "spinning", "arena", "log_severity"], strict=True):
        assert part in str(each.message) and each.filename == __file__


def test_what_cannot_be_done_is_refused():
    session = ort.InferenceSession(MODEL, "reference")
    for message, attempt in {
        "enable_profiling": lambda: ort.InferenceSession(MODEL, ort.SessionOptions(enable_profiling=True)),
        "load_model_format": lambda: ort.SessionOptions().add_session_config_entry("session.load_model_format", "ORT"),
        "terminate": lambda: setattr(ort.RunOptions(), "terminate", True),
        "by its address": lambda: session.io_binding().bind_output("twice", "cpu", 0, np.float32, [2, 2], 1234),
        "no output is bound": lambda: session.run_with_iobinding(session.io_binding()),
        "cannot hold": lambda: ort.OrtValue(X.copy()).update_inplace(X[0]),
    }.items():
        with pytest.raises(ort.OnnxError, match=message):
            attempt()
    with pytest.raises(AttributeError, match="intra_op_threads"):
        ort.SessionOptions().intra_op_threads = 1


def test_an_output_is_not_spread_over_a_value_of_another_shape():
    session, into = ort.InferenceSession(MODEL, "reference"), ort.OrtValue(np.zeros((3, 2, 2), np.float32))
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("twice", into)
    with pytest.raises(ort.OnnxError, match="cannot hold"):
        session.run_with_iobinding(binding)
    assert not into.numpy().any()


@on_devices("reference", slow=("cuda", "vulkan", "opencl", "openvino"))
def test_an_output_may_be_bound_to_its_own_input_on_a_device(device):
    session, state = ort.InferenceSession(MODEL, device), ort.OrtValue.ortvalue_from_numpy(X, device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("twice", state)
    binding.bind_output("turned", device)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert [each.device_name() for each in binding.get_outputs()] == [device] * 2
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [4 * X, 2 * X.T])
