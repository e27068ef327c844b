"""Recurrent layers. Each direction is one loop, whose body is compiled once."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import require, supported
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.activations import elu, hard_sigmoid, leaky_relu, softsign, thresholded_relu
from crosstie.plugins.onnx.operators.indexing import reversed_within
from crosstie.plugins.onnx.operators.quantised import dynamic_matmul
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import widened

State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]
Cell = Callable[[Tensor, State], State]
"""Gives the next state, of which the first part is the output, from one step's projected input."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (ct.relu, {}),
    "tanh": (ct.tanh, {}),
    "sigmoid": (ct.sigmoid, {}),
    "softsign": (softsign, {}),
    "softplus": (ct.softplus, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * ct.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (elu, {"alpha": 1.0}),
}


class Layer(TypedDict, total=False):
    activation_alpha: list[float]
    activation_beta: list[float]
    activations: list[str]
    clip: float
    direction: Literal["forward", "reverse", "bidirectional"]
    hidden_size: int
    layout: Literal[0, 1]


def _activations(layer: Layer, defaults: Sequence[str], direction: int) -> list[Activation]:
    """Each activation takes the next alpha or beta, if it has one."""
    supplies = {"alpha": iter(layer.get("activation_alpha", ())), "beta": iter(layer.get("activation_beta", ()))}
    found: list[Activation] = []
    for name in layer.get("activations") or [*defaults] * 2:
        supported(name.lower() in _ACTIVATIONS, f"the activation {name}")
        function, parameters = _ACTIVATIONS[name.lower()]
        found.append(
            functools.partial(function, **{key: next(supplies[key], usual) for key, usual in parameters.items()})
        )
    require(len(found) >= (direction + 1) * len(defaults), f"each direction needs {len(defaults)} activations")
    return found[direction * len(defaults) :][: len(defaults)]


def _clipped(x: Tensor, layer: Layer) -> Tensor:
    return ct.clip(x, -layer["clip"], layer["clip"]) if "clip" in layer else x


def _one_way(projected: Tensor, lengths: Tensor, cell: Cell, start: State) -> tuple[Tensor, State]:
    outputs = ct.zeros((len(projected), *start[0].shape), start[0].dtype)

    def turn(step: Tensor, state: State) -> State:
        live, new = (step < lengths)[:, None], cell(ct.gather(projected, step), state)
        ct.scatter(outputs, step, ct.where(live, new[0], 0))
        return tuple(ct.where(live, *pair) for pair in zip(new, state, strict=True))

    return outputs, tuple(ct.where((lengths > 0)[:, None], each, 0) for each in ct.loop(len(projected), turn, start))


def _each_way(
    x: Tensor,
    lengths: Tensor | None,
    starts: Sequence[Tensor | None],
    r: Tensor,
    layer: Layer,
    run: Run,
    way: Callable[[int, Tensor], tuple[Tensor, Cell]],
) -> tuple[Tensor, ...]:
    """r is [directions, gates * hidden size, hidden size]. `way` gives a direction's projected inputs and its cell."""
    (directions, _, hidden), batch_first, dtype = r.shape, bool(layer.get("layout")), x.dtype
    require(layer.get("hidden_size", hidden) == hidden, f"hidden_size is not {hidden}, as the weights have it")
    named = layer.get("direction", "forward")
    require(
        directions == (2 if named == "bidirectional" else 1), f"weights for {directions} directions are not {named}"
    )
    x = widened(x.swapaxes(0, 1) if batch_first else x)
    if lengths is not None:
        run.check((lengths >= 0) & (lengths <= len(x)), f"a sequence's length is out of range for {len(x)} steps")
    lengths = ct.full(x.shape[1], len(x)) if lengths is None else lengths
    empty = ct.zeros((directions, x.shape[1], hidden), x.dtype)
    states = [
        empty if each is None else (each.swapaxes(0, 1) if batch_first else each).astype(x.dtype) for each in starts
    ]
    results = []
    for direction in range(directions):
        backward = direction == 1 or named == "reverse"
        projected, cell = way(direction, reversed_within(x, lengths) if backward else x)
        outputs, last = _one_way(projected, lengths, cell, tuple(each[direction] for each in states))
        results.append((reversed_within(outputs, lengths) if backward else outputs, *last))
    y, *lasts = zip(*results, strict=True)
    stacked = ct.stack(y, 2).swapaxes(0, 1) if batch_first else ct.stack(y, 1)
    return tuple(each.astype(dtype) for each in (stacked, *(ct.stack(each, int(batch_first)) for each in lasts)))


def _biases(biases: Tensor | None, weights: Tensor, direction: int) -> tuple[Tensor, ...]:
    """That of the inputs, and that of the state."""
    return tuple(ct.zeros((2, weights.shape[1])) if biases is None else biases[direction].reshape(2, -1))


def _projected(x: Tensor, weights: Tensor, biases: Tensor | None, direction: int) -> Tensor:
    """With both biases, for a cell that only adds them."""
    return ct.linear(x, weights[direction], ct.add(*_biases(biases, weights, direction)))


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    run: Run,
    **layer: Unpack[Layer],
) -> tuple[Tensor, ...]:
    def way(direction: int, x: Tensor) -> tuple[Tensor, Cell]:
        (f,) = _activations(layer, ["Tanh"], direction)

        def cell(projected: Tensor, state: State) -> State:
            return (f(_clipped(projected + ct.linear(state[0], r[direction]), layer)),)

        return _projected(x, w, b, direction), cell

    return _each_way(x, lengths, [h], r, layer, run, way)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    run: Run,
    linear_before_reset: int = 0,
    **layer: Unpack[Layer],
) -> tuple[Tensor, ...]:
    def way(direction: int, x: Tensor) -> tuple[Tensor, Cell]:
        (f, g), (input_bias, state_bias) = _activations(layer, ["Sigmoid", "Tanh"], direction), _biases(b, w, direction)
        gates, rest = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

        def cell(projected: Tensor, state: State) -> State:
            (old,) = state
            both = f(_clipped(projected[:, gates] + ct.linear(old, r[direction, gates], state_bias[gates]), layer))
            keep, reset = ct.unstack(both.reshape(len(old), 2, -1), 1)
            recalled = ct.linear(old if linear_before_reset else reset * old, r[direction, rest], state_bias[rest])
            new = g(_clipped(projected[:, rest] + (reset * recalled if linear_before_reset else recalled), layer))
            return ((1 - keep) * new + keep * old,)

        return ct.linear(x, w[direction], input_bias), cell

    return _each_way(x, lengths, [h], r, layer, run, way)


def _lstm_cell(
    recall: Callable[[Tensor], Tensor], peepholes: Tensor | None, direction: int, coupled: int, layer: Layer
) -> Cell:
    f, g, squash = _activations(layer, ["Sigmoid", "Tanh", "Tanh"], direction)

    def gate(total: Tensor, which: int, memory: Tensor) -> Tensor:
        return f(
            _clipped(total if peepholes is None else total + peepholes[direction].reshape(3, -1)[which] * memory, layer)
        )

    def cell(projected: Tensor, state: State) -> State:
        hidden, memory = state
        into, out, forget, new = ct.unstack((projected + recall(hidden)).reshape(len(hidden), 4, -1), 1)
        into = gate(into, 0, memory)
        memory = (1 - into if coupled else gate(forget, 2, memory)) * memory + into * g(_clipped(new, layer))
        return gate(out, 1, memory) * squash(memory), memory

    return cell


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    run: Run,
    input_forget: int = 0,
    **layer: Unpack[Layer],
) -> tuple[Tensor, ...]:
    def way(direction: int, x: Tensor) -> tuple[Tensor, Cell]:
        cell = _lstm_cell(lambda hidden: ct.linear(hidden, r[direction]), peepholes, direction, input_forget, layer)
        return _projected(x, w, b, direction), cell

    return _each_way(x, lengths, [h, c], r, layer, run, way)


@operator("DynamicQuantizeLSTM", domains=[MICROSOFT])
def quantised_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    run: Run,
    input_forget: int = 0,
    **layer: Unpack[Layer],
) -> tuple[Tensor, ...]:
    def way(direction: int, x: Tensor) -> tuple[Tensor, Cell]:
        def recall(hidden: Tensor) -> Tensor:
            return dynamic_matmul(hidden, r[direction], r_scale[direction], r_zero[direction])

        bias = ct.add(*_biases(b, w.mT, direction))
        projected = dynamic_matmul(x, w[direction], w_scale[direction], w_zero[direction], bias)
        return projected, _lstm_cell(recall, peepholes, direction, input_forget, layer)

    return _each_way(x, lengths, [h, c], r.mT, layer, run, way)
