"""What `torch.compile` promises, whatever the ops."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import crosstie as ct
from crosstie.plugins.torch import FallbackWarning, Unsupported, crossing, programs
from tests.plugins.torch.support import assert_same, compiled

pytestmark = pytest.mark.slow


def test_with_no_options_it_runs_where_the_tensors_are(monkeypatch):
    devices, jit = [], ct.jit
    monkeypatch.setattr(ct, "jit", lambda function, device, **more: devices.append(device) or jit(function, device))
    x = torch.randn(3)
    assert_same(torch.compile(lambda x: x.sin() + 1, backend="crosstie")(x), x.sin() + 1)
    assert devices == [ct.find_device("cpu")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"devise": "cpu"}}, "no option 'devise'"),
        ({"options": {"strict": "no"}}, "True or False"),
        ({"options": {"device": "abacus9"}}, "abacus9"),
        ({"options": {"device": 0}}, "a name such as"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_a_setting_that_means_nothing_is_refused(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="crosstie", **settings)(torch.ones(2))


@pytest.mark.parametrize("function", [lambda x, s: x / s, lambda x, s: x / (-2 * s), lambda x, s: x / math.sin(s)])
def test_a_float_that_varies_keeps_the_sign_of_zero(function):
    run, x = torch.compile(function, backend="crosstie", dynamic=True), torch.ones(3)
    for number in 2.5, 0.0, -0.0:
        torch.testing.assert_close(run(x, number), function(x, number))


def test_host_tensors_cross_without_a_copy():
    x = torch.randn(4, 6)[1:, ::2]
    assert torch.from_dlpack(crossing.to_crosstie(x, ct.find_device("cpu"))).data_ptr() == x.data_ptr()


def test_tensors_may_lie_at_any_address():
    x, weight = (torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1).view(4, 4) for _ in range(2))
    x.copy_(torch.randn(4, 4))
    weight = nn.Parameter(weight.copy_(torch.randn(4, 4)))
    assert_same(compiled(lambda x: x @ weight + weight, "cpu")(x), x @ weight + weight)


@torch.library.custom_op("crosstie_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def with_a_custom_op(x):
    y = x + 1
    double_in_place(y[0])
    return y * 3


LACKING = {
    "lgamma": lambda x: (x.exp().lgamma() + x).T * 2,
    "fft": lambda x: torch.fft.rfft(x * 2).abs() + 1,
    "complex64": lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2) + 1) * 1j) + 1,
    "double_in_place": with_a_custom_op,
    "index_put": lambda x: (x + 1).index_put((x == x,), x.flatten() * 2) - 1,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
    "whole graph": lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
}


@pytest.mark.parametrize("name", LACKING)
def test_what_is_lacking_runs_in_pytorch_and_is_reported_once(name):
    run = compiled(LACKING[name], strict=False, fullgraph=True)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for x in (torch.randn(3, 4), torch.randn(3, 4), torch.randn(5, 4)):
            torch.testing.assert_close(run(x), LACKING[name](x))
    messages = [str(each.message) for each in warned if each.category is FallbackWarning]
    assert any(name in each for each in messages) and len(set(messages)) == len(messages)
    with pytest.raises(Unsupported, match=name):
        compiled(LACKING[name], fullgraph=True)(torch.randn(3, 4))


def test_types_promote_as_in_pytorch():
    def mix(a, b):
        return a + b, a * 2, a * 2.5, a / b, a < b, a == 0.1, a + b[0], torch.where(a > 0, a, b), a.sum(), a.cumsum(0)

    types = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    for first, second in zip(types, types[2:] + types[:2], strict=True):
        a, b = torch.tensor([0.1, 3, 100]).to(first), torch.tensor([1, 2.5, 120]).to(second)
        torch.testing.assert_close(compiled(mix)(a, b), mix(a, b))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_scale_that_rounds_to_one_or_two_resizes_as_in_eager_pytorch(mode):
    def resized(x):
        return [functional.interpolate(x, scale_factor=scale, mode=mode) for scale in (1.05, 2.1, (1.1, 0.6))]

    x = torch.randn(1, 2, 7, 9)
    assert_same(compiled(resized)(x), resized(x))


@pytest.mark.parametrize("shape", [(1, 4, 9), (1, 4, 113, 9), (1, 4, 114, 9), (1, 4, 115, 9), (1, 4, 3, 7, 9)])
def test_nearest_cells_are_those_of_a_contiguous_tensor_in_any_layout(shape):
    def resized(x):
        return [functional.interpolate(x, scale_factor=scale) for scale in (1.05, 2.1)]

    x = torch.randn(shape)
    assert_same(compiled(resized)(x), resized(x))
    torch.testing.assert_close(compiled(resized)(x.movedim(1, -1).contiguous().movedim(-1, 1)), resized(x))


def test_rows_are_counted_and_multiplied_in_groups_as_in_a_mixture_of_experts():
    def mixed(x, weights, ids):
        counts = torch.histc(ids, bins=4, min=0, max=3)
        return counts, torch._grouped_mm(x, weights.mT, counts.cumsum(0, dtype=torch.int32))[:5].float()

    arrays = torch.randn(6, 16).bfloat16(), torch.randn(4, 8, 16).bfloat16(), torch.tensor([0.0, 0, 2, 3, 3, 4])
    torch.testing.assert_close(compiled(mixed)(*arrays), mixed(*arrays), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangle_with_a_unit_diagonal_is_solved(upper):
    def solved(a, b):
        return torch.linalg.solve_triangular(a, b, upper=upper, left=upper, unitriangular=True)

    a, b = torch.linspace(-1, 1, 2 * 11 * 11).reshape(2, 11, 11).mT / 3, torch.randn(11, 11)
    assert_same(compiled(solved)(a, b), solved(a, b))


def test_topk_ranks_a_nan_above_infinity():
    def ranked(x):
        return [x.to(dtype).topk(k, largest=top).indices for dtype in types for top, k in ((True, 3), (False, 4))]

    types, limit = (torch.float32, torch.float64), torch.finfo().max
    for x in (row := torch.tensor([limit, torch.inf, torch.nan, -limit, -torch.inf]), row.flip(0)):
        assert_same(compiled(ranked)(x), ranked(x))


def test_results_have_pytorchs_strides():
    def f(x, w):
        y = functional.conv2d(x, w)
        return y, y.relu().permute(0, 2, 3, 1).view(-1, 4), (x + 1).mT.contiguous(), x.sum(1)[..., ::2].expand(2, 5, 3)

    x, w = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last), torch.randn(4, 3, 2, 2)
    assert_same(compiled(f)(x, w), f(x, w))


def writes(x, y):
    row = x[1]
    x.mul_(2)
    x.T[0] += y[:3]
    y[torch.tensor([0, 2])] = 7.0
    z = (x + row).T
    z.unsqueeze_(0)[0, 1:3].zero_()
    z.masked_fill_(z > 1, -1)
    torch.add(row, 1, out=y)
    x.view(-1)[::5].clamp_(min=0)
    return x, row, z, z[0, 0]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_writes_and_aliases_are_as_in_pytorch(device):
    ours = torch.randn(3, 4), torch.randn(4)
    theirs, version = [each.clone() for each in ours], ours[0]._version
    got, want = compiled(writes, device)(*ours), writes(*theirs)
    assert_same((got, list(ours)), (want, theirs))
    assert got[0] is ours[0] and ours[0]._version > version
    for results in (got, want):
        results[1].add_(5), results[3].add_(5)
    assert_same((got, list(ours)), (want, theirs))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "dropout", [nn.Dropout().eval(), nn.Dropout(0), lambda x: torch.dropout(x, 0.5, False)], ids=["eval", "0", "op"]
)
def test_dropout_that_drops_nothing_gives_its_input(dropout, autocast):
    def f(x):
        y = x + 1
        dropout(y).mul_(2)
        return y

    x = torch.randn(4)
    with torch.autocast("cpu", enabled=autocast):
        assert_same(compiled(f)(x), f(x))


def test_a_result_is_never_its_input_or_an_earlier_result():
    x, run = torch.ones(3), compiled(lambda x: (x.clone(), x * 1, torch.ones(3), torch.ones(3)), "cpu")
    results = [x, *run(x), *run(x)]
    assert len({each.data_ptr() for each in results}) == len(results)


def test_a_write_to_inputs_that_overlap_goes_to_pytorch():
    def f(a, b):
        a.add_(1)
        return a + b

    run, ours, theirs = compiled(f, strict=False), torch.zeros(6), torch.zeros(6)
    assert_same(run(ours[:3], ours[3:]), f(theirs[:3], theirs[3:]))
    with pytest.warns(FallbackWarning, match="overlaps"):
        assert_same(run(ours[:3], ours[1:4]), f(theirs[:3], theirs[1:4]))
    assert_same(ours, theirs)


def test_batch_norm_in_training_updates_its_buffers():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(8, 3) + 2
    run = compiled(ours)
    for _ in range(2):
        assert_same(run(x), theirs(x))
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(run.eval()(x), theirs.eval()(x))


def test_new_shapes_are_not_recorded_again(monkeypatch):
    def f(x, scale):
        n = x.shape[0]
        y = functional.layer_norm(x, [4], eps=scale) * scale + torch.arange(n)[:, None] / n**0.5
        return y[: n // 2].reshape(-1), y.new_ones(n + 1), n * 2

    recordings, make = set(), programs.Program.__init__
    monkeypatch.setattr(programs.Program, "__init__", lambda *args: recordings.add(args[1]) or make(*args))
    run = compiled(f, dynamic=True)
    for n in (6, 7, 12, 6):
        x = torch.randn(n, 4)
        assert_same(run(x, 0.5), f(x, 0.5))
    assert len(recordings) == 1
    assert_same(run(x, 0.25), f(x, 0.25))


def test_shapes_and_numbers_may_depend_on_values():
    def f(x):
        places = (x > 0).nonzero()[:, 0]
        return x[places] * 2 + x.argmax().item()

    run = compiled(f, fullgraph=True)
    for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
        assert_same(run(x), f(x))


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda x, ids: x[ids], -5),
        (lambda x, ids: x[ids], 2**32),
        (lambda x, ids: functional.embedding(ids, x), -1),
        (lambda x, ids: x.index_select(1, ids), 4),
        (lambda x, ids: x.gather(0, ids[None]), 4),
        (lambda x, ids: x.scatter(0, ids[None], 1.0), -1),
        (lambda x, ids: x.index_put_((ids,), x[0] * 2), 4),
        (lambda x, ids: functional.one_hot(ids, 4), 4),
        (lambda x, ids: functional.cross_entropy(x[:2], ids), 4),
        (lambda x, ids: 7 // (ids - 2), 2),
    ],
)
def test_an_index_out_of_range_raises_and_writes_nothing(f, bad):
    x, run = torch.randn(4, 4), compiled(f)
    assert_same(run(x.clone(), torch.tensor([1, 3])), f(x.clone(), torch.tensor([1, 3])))
    with pytest.raises((IndexError, RuntimeError)) as eager:
        f(x.clone(), torch.tensor([1, bad]))
    before = x.clone()
    with pytest.raises(eager.type, match="out of range|ZeroDivision"):
        run(x, torch.tensor([1, bad]))
    assert torch.equal(x, before)


def test_random_numbers_are_those_of_eager_pytorch():
    def f(x):
        return functional.dropout(x, 0.5) + torch.randn(50), torch.rand_like(x) - torch.rand_like(x), torch.randperm(50)

    run, x = compiled(f), torch.ones(50)
    torch.manual_seed(3)
    got = run(x), run(x)
    torch.manual_seed(3)
    assert_same(got, (f(x), f(x)))
    assert not torch.equal(got[0][0], got[1][0])


def test_autocast_and_inference_mode_are_honoured():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.03, rtol=0.03)
    with torch.inference_mode():
        assert_same(compiled(model)(x + 1), model(x + 1))


def test_a_change_of_grad_mode_outlasts_the_call():
    def f(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        assert not compiled(f)(torch.ones(2, requires_grad=True)).requires_grad
        assert not torch.is_grad_enabled()


@torch.enable_grad()
def test_gradients_are_those_of_eager_pytorch():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(2, 3, 4, requires_grad=True)

    def gradients(f):
        doubled = x * 2
        y, best = f(x, doubled)
        assert not best.requires_grad
        first = torch.autograd.grad(y.mul_(3).square().sum(), [x, *model.parameters()], create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), x)

    def f(x, doubled):
        return model(x + doubled), x.argmax()

    torch.testing.assert_close(gradients(compiled(f)), gradients(f))


@torch.enable_grad()
def test_an_input_that_is_given_back_may_be_written_and_a_custom_backward_still_counts():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x

        @staticmethod
        def backward(context, gradient):
            return -gradient

    x = torch.randn(4, requires_grad=True)
    compiled(lambda x: functional.dropout(x, training=False))(x * 2).mul_(3).sum().backward()
    assert_same(x.grad, torch.full((4,), 6.0))
    assert_same(torch.autograd.grad(compiled(lambda x: Reversed.apply(x))(x).sum(), x)[0], -torch.ones(4))


def test_no_gradient_flows_through_what_ran_before_gradients_were_enabled():
    def f(x):
        fixed = x * x
        with torch.enable_grad():
            return fixed * x

    x = torch.randn(5, requires_grad=True)
    assert_same(*(torch.autograd.grad(each(x), x, torch.ones(5)) for each in (compiled(f), f)))


@torch.enable_grad()
def test_autocast_around_backward_leaves_the_forward_pass_as_it_was():
    def f(x):
        return (x.detach() @ x.detach()) * x

    x = torch.randn(8, 8, requires_grad=True)
    results = compiled(f)(x), f(x)
    with torch.autocast("cpu"):
        assert_same(*(torch.autograd.grad(each.sum(), x) for each in results))


def test_tangents_are_not_lost():
    run, x = compiled(lambda x: x.sin() * 2, strict=False), torch.randn(4)
    run(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward mode"):
        assert_same(forward_ad.unpack_dual(run(forward_ad.make_dual(x, torch.ones(4)))).tangent, x.cos() * 2)


@torch.enable_grad()
@pytest.mark.parametrize(("layer", "cause"), [(nn.Dropout, "random"), (lambda: nn.BatchNorm1d(4), "writes")])
def test_training_that_cannot_be_repeated_runs_in_pytorch(layer, cause):
    model, x = nn.Sequential(nn.Linear(4, 4), layer()), torch.randn(6, 4)
    with pytest.warns(FallbackWarning, match=cause):
        compiled(model, strict=False)(x).square().sum().backward()
    assert model[0].weight.grad.any()
    with pytest.raises(Unsupported, match=cause):
        compiled(model)(x)


@pytest.mark.parametrize(("causal", "keys"), [(False, 6), (True, 4), (True, 6)])
def test_attention_runs_under_autocast(causal, keys):
    def f(q, k):
        return functional.scaled_dot_product_attention(q, k, k, is_causal=causal)

    q, k = torch.randn(2, 2, 4, 8), torch.randn(2, 2, keys, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(f)(q, k), f(q, k), atol=0.03, rtol=0.03)


def test_a_literal_starts_afresh_on_each_call():
    run = compiled(lambda x: x + torch.tensor([1.0]).add_(1))
    assert [run(torch.zeros(1)).item() for _ in range(2)] == [2, 2]
