"""Small programs that go through the whole scheduler, where memory is reused and steps overlap."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import Stage, grid, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.core.tracing.tensor import Tensor

_CLOSE = 1e-4


def _normed(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6))


@promise("empty arrays", group="Programs", stage=Stage.PROGRAMS)
def empty_arrays_do_nothing(rig: Rig) -> None:
    a, nothing = ct.asarray(np.arange(8.0), device=rig.device), ct.asarray(np.zeros((0, 4)), device=rig.device)
    doubled, copied, total = rig.jit(lambda a, b: (a[3:3] * 2, b.copy(), ct.sum(b, axis=0)))(a, nothing)
    rig.expect_equal(doubled, np.zeros(0), "an empty slice, doubled")
    rig.expect_equal(copied, np.zeros((0, 4)), "a copy of an empty array")
    rig.expect_equal(total, np.zeros(4), "the sum of no rows")


@promise("overlapped steps", grid(steps=8), grid(steps=[2, 20]), group="Programs", stage=Stage.PROGRAMS)
def step_sees_its_input_as_submitted(rig: Rig, steps: int = 2) -> None:
    """The host rewrites one array while slow steps that took it are still queued."""
    matrix, source = ct.constant(np.eye(256), ct.f32), np.zeros((64, 256), np.float32)
    step, pending = rig.jit(lambda x: x @ matrix @ matrix + 1), []
    for value in range(steps):
        source[:] = value
        pending.append(step.submit(source))
    for value, each in enumerate(pending):
        rig.expect_equal(each.result(), np.full(source.shape, value + 1), f"step {value}")


@promise(
    "overlapped steps", grid(first=[0, 1]), grid(first=[0, 1], sync="blocking"), group="Programs", stage=Stage.PROGRAMS
)
def pipeline_of_two_devices(rig: Rig, first: int = 1, sync: str = "async") -> None:
    """More steps than there are slots go from the host through both devices, with no read in between."""
    a, b = (rig.device, rig.reference) if first else (rig.reference, rig.device)

    def function(x: Tensor) -> Tensor:
        with ct.on(a):
            y = x * 2 + 1
        with ct.on(b):
            return y * y

    step = rig.jit(function, [a, b], sync=sync)
    pending = [step.submit(np.full((32, 1024), value, np.float32)) for value in range(8)]
    for value, each in enumerate(pending):
        rig.expect_equal(each.result(), np.full((32, 1024), (2 * value + 1) ** 2), f"step {value}")


@promise("relaunch", stage=Stage.PROGRAMS)
def same_buffer_in_another_shape(rig: Rig) -> None:
    row, matrix = ct.ones((1, 512), device=rig.device), ct.ones((512, 8), device=rig.device)
    product = rig.jit(lambda a, b: a @ b)
    for length in (256, 512, 256):
        rig.expect_equal(product(row[:, :length], matrix[:length]), np.full((1, 8), length), f"length {length}")


@promise("relaunch", stage=Stage.PROGRAMS)
def one_program_takes_new_arrays(rig: Rig) -> None:
    """An executable that rebinds is moved while its earlier launches may still be queued."""

    def advance(x: Tensor, count: Tensor) -> Tensor:
        count += 1
        return x + count

    step, values = rig.jit(advance), rig.rng.integers(0, 1000, (6, 2, 256), np.int32)
    pairs = [[ct.asarray(each, device=rig.device) for each in pair] for pair in values]
    rig.expect_equal(step(*pairs[0]), values[0].sum(0) + 1, "the first call")
    results = [step(*pair) for pair in pairs[1:]]
    for (_, count), result, given in zip(pairs[1:], results, values[1:], strict=True):
        rig.expect_equal(result, given.sum(0) + 1, "the result on other arrays")
        rig.expect_equal(count, given[1] + 1, "an argument that was written")


@promise("relaunch", grid(steps=20), grid(steps=[300, 1100]), stage=Stage.PROGRAMS)
def state_carries_from_launch_to_launch(rig: Rig, steps: int = 3) -> None:
    def advance(position: Tensor, history: Tensor, value: Tensor) -> None:
        ct.scatter(history, position, value + position)
        position += 1

    position, history = ct.zeros(1, ct.i32, rig.device), ct.zeros(steps, ct.i32, rig.device)
    step, values = rig.jit(advance), rig.rng.integers(0, 1000, steps, np.int32)
    for index in range(steps):
        step(position, history, values[index : index + 1])
    rig.expect_equal(history, values + np.arange(steps), "what the steps wrote")


@promise("fusion keeps meaning", group="Programs", stage=Stage.PROGRAMS)
def fusion_keeps_a_value_that_another_device_reads(rig: Rig) -> None:
    def function(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        with ct.on(rig.device):
            normed = ct.rms_norm(x)
            weighted = normed * w
        with ct.on(rig.reference):
            return weighted, normed + 1

    x, w = rig.rng.standard_normal((4, 1024), np.float32), rig.rng.standard_normal(1024, np.float32)
    weighted, shifted = rig.jit(function, [rig.device, rig.reference])(x, w)
    rig.expect_equal(weighted, _normed(x) * w, "the weighted norm", _CLOSE)
    rig.expect_equal(shifted, _normed(x) + 1, "the norm's second reader", _CLOSE)


@promise("fusion keeps meaning", group="Programs", stage=Stage.PROGRAMS)
def fusion_keeps_snapshots_with_a_second_reader(rig: Rig) -> None:
    def function(q: Tensor, beta: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        slots = ct.constant([1])
        y, snapshots = ct.gated_delta(q, q, q, -beta[..., None], beta, cache, slots, [0], [2], snapshots=2)
        ct.scatter(cache, slots, snapshots)
        return y, snapshots + 1

    q, beta = rig.rng.standard_normal((1, 2, 2, 32), np.float32) / 6, rig.rng.random((1, 2, 2), np.float32)
    ours = rig.rng.standard_normal((2, 2, 2, 32, 32), np.float32)
    theirs = ours.copy()
    found, wanted = rig.jit(function)(q, beta, ours), rig.jit(function, [rig.reference])(q, beta, theirs)
    for name, a, b in zip(
        ("the output", "the second reader", "the cache"), (*found, ours), (*wanted, theirs), strict=True
    ):
        rig.expect_equal(a, b, name, _CLOSE)


@promise("fusion keeps meaning", grid(onto=["x", "w"], wide=[0, 1]), group="Programs", stage=Stage.PROGRAMS)
def fusion_onto_its_own_input(rig: Rig, onto: str = "x", wide: int = 0) -> None:
    """The weight is a whole array, or else the first row of the one that is written."""

    def function(x: Tensor, w: Tensor) -> None:
        (x if onto == "x" else w)[...] = ct.rms_norm(x) * (w if wide else w[0])

    x, w = rig.rng.standard_normal((2, 4, 1024), np.float32)
    arrays = [ct.asarray(each, device=rig.device) for each in (x, w)]
    rig.jit(function)(*arrays)
    rig.expect_equal(arrays[onto != "x"], _normed(x) * (w if wide else w[0]), onto, _CLOSE)


@promise("reused memory", grid(rows=4), grid(rows=[1, 64, 300]), group="Programs", stage=Stage.PROGRAMS)
def temporaries_share_memory(rig: Rig, rows: int = 4) -> None:
    """A long chain, whose links take each other's bytes, and each of which reads all of the one before."""
    matrix = ct.constant(rig.rng.standard_normal((128, 128)) / 12, ct.f32)

    def function(x: Tensor) -> Tensor:
        for _ in range(6):
            x = ct.rms_norm(x[::-1, ::-1] + ct.softmax(x @ matrix) - ct.mean(x, axis=0))
        return x

    step, judge = rig.jit(function), rig.jit(function, [rig.reference])
    for x in rig.rng.standard_normal((3, rows + 1, 128), np.float32):
        rig.expect_equal(step(x), judge(x), "the end of the chain", 10 * _CLOSE)
