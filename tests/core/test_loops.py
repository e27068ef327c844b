import numpy as np
import pytest

import crosstie as ct
from tests.core.random_programs import random_devices
from tests.support.devices import on_devices

RNG = np.random.default_rng(0)
XS, W = RNG.normal(size=(6, 2, 8)).astype(np.float32), RNG.normal(0, 0.3, (8, 8)).astype(np.float32)


def unrolled(count, body, carry):
    for turn in range(count):
        carry = body(ct.asarray(turn), carry)
    return carry


def recurrence(loop, xs, scale):
    states, w = ct.zeros(xs.shape), ct.constant(W)

    def step(i, carry):
        now, before = carry
        states[i] = new = ct.tanh(xs[i] * scale + ct.linear(now, w) - before)
        return new, now

    return loop(len(xs), step, (ct.zeros((2, 8)), xs[0] * 2)), states + 1


@on_devices("reference", "cpu", slow=["opencl", "vulkan", "openvino"])
def test_a_loop_gives_what_its_unrolled_form_gives(device):
    run, judge = ct.jit(recurrence, device), ct.jit(recurrence, "reference")
    for scale in (1.0, 0.5):
        (found, states), (wanted, all_wanted) = run(ct.loop, XS * scale, scale), judge(unrolled, XS * scale, scale)
        np.testing.assert_allclose([*found, *states], [*wanted, *all_wanted], atol=1e-5)


def test_the_plan_does_not_grow_with_the_count():
    run = ct.jit(lambda x, count: ct.loop(count, lambda i, total: total + i % 3, x), "reference")
    short, long = (run.plan(np.int32([0]), count) for count in (2, 3000))
    assert [len(plan.graph.nodes) for plan in (short, *short.loops)] == [
        len(p.graph.nodes) for p in (long, *long.loops)
    ]
    assert "Each turn of loop 1" in str(long)
    assert [run(np.int32([5]), count).tolist() for count in (0, 300)] == [[5], [305]]


@pytest.mark.parametrize("seed", range(15))
def test_nested_loops_write_state_and_change_device(seed):
    devices = random_devices(seed)

    def function(total, a, b):
        def inner(j, pair):
            with ct.on(devices[-1]):
                total[...] += pair[0] * j
            return pair[::-1]

        return ct.loop(3, lambda i, pair: ct.loop(3, inner, (pair[0] + i, pair[1])), (a, b))

    run = ct.jit(function, devices)
    totals = [ct.zeros(1, ct.i32, devices[seed % 2]) for _ in range(2)]
    pending = [run.submit(total, np.int32([1]), np.int32([10])) for total in totals]
    assert [np.ravel(each.result()).tolist() for each in pending] == [[11, 3]] * 2
    assert [total.tolist() for total in totals] == [[(10 + 2) + (1 + 22) + (11 + 6)]] * 2


def test_a_loop_runs_outside_a_trace():
    assert ct.loop(4, lambda i, x: x * 2 + i, ct.ones(2, device="reference")).tolist() == [27, 27]


@pytest.mark.parametrize(
    ("count", "body", "message"),
    [
        (2, lambda i, x: x[:1], "keeps its type and shape"),
        (2, lambda i, x: (x, x), "nested as it was given"),
        (-1, lambda i, x: x, "from 0"),
        (2.5, lambda i, x: x, "integer"),
    ],
)
def test_a_mistake_names_its_cause(count, body, message):
    with pytest.raises(ct.TraceError, match=message):
        ct.loop(count, body, ct.ones(2, device="reference"))
