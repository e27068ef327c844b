import math
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import crosstie as ct
from crosstie.conformance.first_use.checking import check_nodes
from crosstie.conformance.first_use.lifted_nodes import lift
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.oracle import Oracle
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import tags_of
from crosstie.core.graph import Node, Op, Role, Storage, View
from crosstie.core.graph.dtypes import Q4_K
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace
from tests.conformance.faults import FAULTS
from tests.conformance.planted import Fault, Good


@dataclass(frozen=True)
class Opaque(Op):
    name = "opaque"

    def oracle(self, *inputs):
        raise KeyError("a slip")


def _operand(shape, dtype):
    return Tensor(View.dense(Storage(math.prod(shape) * dtype.itemsize, Role.STATE), shape, dtype))


CUT_TAGS = {"extent:over_4K", "depth:over_256"}
SCRIPT = """
import sys
import numpy as np
import crosstie as ct

print(np.asarray(ct.jit(ct.cumulative_sum, "planted")(np.int32([1, 2, 3]))))
print("crosstie.conformance.running.session" in sys.modules, "pytest" in sys.modules)
"""


@pytest.fixture(autouse=True)
def checking(monkeypatch, cache):
    monkeypatch.delenv("CROSSTIE_CHECK", raising=False)


def add_one(device, **options):
    return np.asarray(ct.jit(lambda x: x + 1, device, **options)(np.zeros(13, np.float32)))


def scan(device):
    return np.asarray(ct.jit(ct.cumulative_sum, device)(np.ones(600, np.float32)))


@pytest.mark.slow
def test_a_script_without_a_guard_survives_a_crashing_kernel_and_remembers(planted, tmp_path):
    planted("integer_scan_crashes")
    (tmp_path / "script.py").write_text(SCRIPT)
    first, second = (
        subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True) for _ in "12"
    )
    assert first.stdout == "[1 3 6]\nTrue False\n", first.stderr
    assert "op:cumsum is disabled" in first.stderr
    assert (second.stdout, second.stderr) == ("[1 3 6]\nFalse False\n", "")


def test_a_device_without_a_name_is_checked_here_and_routed_round(capsys, conform, install):
    device = FAULTS["map_drops_its_tail"].devices()[0]
    assert not (add_one(device, check=False) == 1).all()
    assert (add_one(device) == 1).all()
    assert "op:map size:ragged is disabled" in capsys.readouterr().err
    assert not ct.jit(lambda x: x + 1, device).plan(np.zeros(16, np.float32)).fallbacks
    (case,) = [case for case, r in certificates.load(device).results.items() if case[:4] == "node" and r.repeat]
    install(device)
    assert conform("--device", "planted", "--case", case, "--in-process")[0] == 1


def test_a_device_that_workers_cannot_open_is_checked_here(install, capsys):
    device = Good()
    install(device)
    assert (add_one(device) == 1).all()
    assert "tested in this process instead" in capsys.readouterr().err
    assert certificates.load(device).counts["pass"] > 5


def test_a_broken_compiler_is_an_error_and_is_not_remembered(monkeypatch):
    def compile(partition):
        raise ct.DeviceError("the compiler is missing")

    device = Good()
    with monkeypatch.context() as patch, pytest.raises(ct.DeviceError, match="the compiler is missing"):
        patch.setattr(device, "compile", compile)
        ct.jit(ct.softmax, device)(np.zeros(3))
    assert not ct.jit(ct.softmax, device).plan(np.zeros(3)).fallbacks


@pytest.mark.parametrize("defined, outcome", [(True, ["wrong"]), (False, [])])
def test_an_op_of_the_users_own_is_judged_by_its_decomposition(defined, outcome):
    @dataclass(frozen=True)
    class Twice(Op):
        name = "twice"

        def decompose(self, x):
            return x + x if defined else None

    def thrice(kernel):
        kernel.write(kernel.read(0) * 3)

    device = Good()
    device.fault = Fault("thrice", None, "op:twice", lambda node: node.op.name == "twice", thrice)
    found = ct.jit(lambda x: emit(Twice(), [x], x.shape, x.dtype), device)(np.ones(4, np.float32))
    results = certificates.load(device).results
    assert [result.outcome for case, result in results.items() if "twice" in case] == outcome
    assert (np.asarray(found) == (2 if defined else 3)).all()


def test_the_flag_skips_it(monkeypatch):
    monkeypatch.setenv("CROSSTIE_CHECK", "0")
    add_one(Good())
    assert not certificates.stored()


@pytest.mark.parametrize("damage", ["cut", "newer", "unwritable"])
def test_a_certificate_that_cannot_be_used_gives_a_message_and_no_false_pass(damage, cache, capsys):
    device = Good()
    path = certificates.path_of(device)
    if damage == "unwritable":
        cache.write_text("a file where the folder should be")
    else:
        scan(device)
        text = path.read_text()
        path.write_text(text[:-40] if damage == "cut" else text.replace('"version": 2', '"version": 3'))
    device.fault = FAULTS["scan_forgets_its_carry"]
    assert scan(device)[-1] == 600
    assert {"cut": "is damaged", "newer": "upgrade", "unwritable": "writable folder"}[damage] in capsys.readouterr().err
    assert damage != "newer" or '"version": 3' in path.read_text()


def test_a_large_node_is_cut_down_within_its_class():
    device = Good()
    weights = [ct.lazy_constant(pytest.fail, (14336, 4096), Q4_K) for _ in range(2)]
    step = ct.jit(lambda x: ct.silu(ct.linear(x, weights[0])) * ct.linear(x, weights[1]), device, check=False)
    (node,) = step.plan(np.zeros((16, 4096), np.float32)).graph.nodes
    shapes = []
    for each in lift(node, device):
        bench = Bench(device, np.random.default_rng(0))
        each.build(bench)
        (small,) = bench.routed
        assert {tag for tag in tags_of(small, small.kernel) ^ tags_of(node, node.kernel)} <= CUT_TAGS
        shapes.append(small.inputs[1].shape)
    (fewer_rows, depth), (rows, less_depth) = shapes
    assert (depth, rows) == (4096, 14336) and fewer_rows <= 1024 and less_depth <= 512


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["convolution", "rows"])
def test_a_large_batch_is_cut_down_and_still_passes(kind):
    """Windows, and a batch that is joined with another axis, both hide the batch from a cut by length."""
    weights = ct.constant(np.random.default_rng(0).normal(size=(24, 8, 3, 3)).astype("f4"))
    programs = {
        "convolution": (lambda x: ct.relu(ct.conv(x, weights) + 1), (64, 8, 66, 66)),
        "rows": (
            lambda x: ct.relu((x.reshape(-1, 72) @ weights.reshape(24, 72).T).reshape(64, 2000, 24)),
            (64, 2000, 72),
        ),
    }
    (function, shape), device = programs[kind], ct.find_device("cpu")
    (node,) = ct.jit(function, device, check=False).plan(np.zeros(shape, "f4")).graph.nodes
    smallest = lift(node, device)[0].node
    assert smallest.outputs[0].size <= node.outputs[0].size // 2
    assert smallest.outputs[0].shape[1:] == node.outputs[0].shape[1:]
    assert check_nodes(device, (), {kind: node}) == {kind}


def test_a_cut_keeps_lengths_that_follow_from_each_other():
    """The rows are as many as a head has elements, and the table has half as many pairs."""
    device, table = ct.find_device("cpu"), ct.constant(np.ones((8, 64, 2), "f4"))
    step = ct.jit(lambda x, positions: ct.rope(x, table, positions), device, check=False)
    (node,) = step.plan(np.zeros((128, 384, 128), "f4"), np.zeros(128, "i4")).graph.nodes
    assert node.op.name == "rope"
    for each in lift(node, device):
        x, angles, _ = each.node.inputs
        assert x.size < node.inputs[0].size and 2 * angles.shape[1] <= x.shape[-1]


@pytest.mark.parametrize("pages", [256, 1025, 8192])
def test_attention_over_a_large_pool_is_checked_on_fewer_pages(pages):
    """The fused node sees each cache both as pages and as rows of cells, so no one length can be cut."""
    device, shape = Good(), (pages, 64, 8, 128)
    with Trace().recording() as trace:
        q, k, v = (_operand(each, ct.f32) for each in ((1, 32, 128), (1, 8, 128), (1, 8, 128)))
        caches, table = [_operand(shape, ct.f16) for _ in range(2)], _operand((4096, 64, 2), ct.f32)
        ids, cells, page_table = (_operand(each, ct.i32) for each in ((1,), (1,), (1, 64)))
        for cache, new in zip(caches, (ct.rope(k, table, ids), v), strict=True):
            cache.reshape(-1, 8, 128)[cells] = new
        result = ct.paged_attention(ct.rope(q, table, ids)[None], *caches, page_table, ids[None])
    inputs = [each.view for each in (q, k, v, *caches, table, ids, cells, page_table)]
    outputs = (result.view, *(cache.reshape(-1, 8, 128).view for cache in caches))
    node = Node(Opaque(), tuple(inputs), outputs, device=device, kernel="plain", body=tuple(trace.nodes))
    device.kernels = lambda node: ["plain"]
    for each in lift(node, device):
        small, _, _, keys = each.node.inputs[:4]
        assert small.shape[-1] == 128 and keys.shape[1:] == shape[1:] and keys.size <= 2**25
        bench = Bench(device, np.random.default_rng(0))
        each.build(bench)
        oracle = Oracle(bench.contents)
        oracle.run(bench.routed)
        assert np.isfinite(oracle.values(bench.routed[0].outputs[0])).all()
    assert lift(node, device)[0].node.inputs[0].shape == q.shape


def test_an_op_that_only_has_an_oracle_is_not_cut():
    device = Good()
    node = Node(Opaque(), (_operand((4096, 4096), ct.f32).view,), (_operand((4096, 2048), ct.f32).view,), kernel="k")
    device.kernels = lambda node: ["k"]
    assert [each.node.inputs[0].shape for each in lift(node, device)] == [(4096, 4096)]


def test_a_large_op_that_cannot_be_judged_is_passed_over():
    @dataclass(frozen=True)
    class Bare(Op):
        name = "bare"

    device, views = Good(), [(_operand((4096, 2048), ct.f32).view,) for _ in range(2)]
    assert check_nodes(device, (), {"bare": Node(Bare(), *views, kernel="plain")}) == {"bare"}


def test_an_error_in_an_oracle_is_reported_and_disables_nothing(capsys):
    device = Good()
    device.fault = Fault(
        "copies", None, "op:opaque", lambda node: node.op.name == "opaque", lambda k: k.write(k.read(0))
    )
    found = ct.jit(lambda x: emit(Opaque(), [x], x.shape, x.dtype), device)(np.ones(4, np.float32))
    assert (np.asarray(found) == 1).all() and not certificates.load(device).disabled
    assert "goes unchecked, since the oracle failed on opaque: KeyError('a slip')" in capsys.readouterr().err


def test_a_lifted_node_keeps_the_rows_of_a_small_constant():
    device, weight = ct.find_device("cpu"), ct.constant(np.zeros((3, 68), np.uint8), "Q8_0")
    (node,) = (
        ct.jit(lambda x: ct.linear(x, weight), device, check=False).plan(np.zeros((1, 64), np.float32)).graph.nodes
    )
    bench = Bench(device, np.random.default_rng(0))
    lift(node, device)[0].build(bench)
    assert bench.routed[0].inputs[1].storage.constant.bytes().shape == (3, 68)
