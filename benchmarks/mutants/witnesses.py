"""Ordinary programs that a mutant may break. They share no shapes, data or tolerances with the suite.

Their values are small integers times a power of two, so every device gives the same bits, but for a few functions.
"""

import math

import numpy as np

import crosstie as ct

_MAPS = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "max": ct.maximum,
    "lt": lambda x, y: x < y,
    **{name: lambda x, y, name=name: getattr(ct, name)(x) for name in ("exp", "log", "sqrt", "tanh", "floor")},
}
_ROUNDED = ("div", "exp", "log", "sqrt", "tanh")


def _lengths(rng, op, hints, attempt):
    """For a product (..., m, k, n), for a gather or a scatter (rows, ids, ...), and otherwise the operand's."""
    fewest = {"matmul": 3, "gather": 2, "scatter": 2}.get(op, 1)
    long = hints.get("length", 0)
    rank = hints.get("rank", 1 if long > 2**21 else 2) + (fewest > 1)
    lengths = [rng.randint(2, 3 if long or rank > 4 else 19) for _ in range(max(rank, fewest))]
    # Each attempt makes another axis the long one, and later ones make it longer still.
    axis = [-1, 0, -2][attempt % 3] % len(lengths)
    if long > 2**21:
        axis, lengths = 0, [2] * len(lengths)
    if long:
        lengths[axis] = long * (16 if attempt > 2 and long < 2**16 else 1) + rng.randint(1, min(long, 2**16))
    if "remainder" in hints:
        (tile, rest), row = hints["remainder"], -2 if op == "matmul" else -1
        lengths[row] += 2 * tile + (rest - lengths[row]) % tile
    return lengths


def _values(rng, shape, hints, spiced):
    kind, bound = hints.get("values") if spiced else None, hints.get("bound", 0)
    values = rng.integers(1, 4, shape, np.int8).astype(np.float32)
    if kind in ("nan", "inf", "fine"):
        values.flat[rng.integers(values.size)] = {"nan": np.nan, "inf": np.inf, "fine": 2049}[kind]
    if kind == "level":
        values[...] = 0.1
    if kind in ("large", "small"):
        values *= np.float32(2.0 ** (math.ceil(math.log2(bound)) - (3 if kind == "small" else 0)))
    if hints.get("values") == "integer":
        return values.astype(np.int32) * (int(bound) if spiced else 1)
    return values.astype(hints.get("dtype", ct.f32).stored_as)


def _laid_out(values, layout, device):
    if layout == "reversed":
        return ct.asarray(values[..., ::-1], device=device)[..., ::-1]
    if layout == "transposed":
        return ct.asarray(values.T, device=device).T
    if layout == "unaligned":
        return ct.asarray(np.append(values.flat[:1], values), device=device)[1:].reshape(values.shape)
    return ct.asarray(values, device=device)


def _scatter(values, ids, target):
    ct.scatter(target, ids, values)


class Witness:
    """It runs twice, on different values, and gives its results, its inputs and the memory after them as they end."""

    def __init__(self, mutant, rng, attempt):
        self.op, self.hints, self.seed = mutant.op, mutant.when.hints, rng.randrange(2**32)
        self.lengths = _lengths(rng, self.op, self.hints, attempt)
        self.function = self.hints.get("function", "add" if self.op == "map" else "sum")

    def _program(self, rng):
        """The function, the shapes of its operands of values, and its ids."""
        lengths = self.lengths
        if self.op == "matmul":
            *batch, m, k, n = lengths
            return ct.matmul, [(*batch, m, k), (*batch, k, n)], None
        if self.op in ("gather", "scatter"):
            rows, count, *rest = lengths
            if self.op == "gather":
                return ct.gather, [(rows, *rest)], np.append(rng.integers(0, rows, count - 1), rows - 1)
            return _scatter, [(count, *rest), (rows, *rest)], max(rows, count) - 1 - np.arange(count)
        functions = {
            "map": lambda x, y: _MAPS[self.function](x, y),
            "copy": lambda x: x.copy(),
            "reduce": lambda x: getattr(ct, self.function)(x, -1),
            "cumsum": lambda x: ct.cumulative_sum(x, -1),
            "top_k": lambda x: ct.top_k(x, min(x.shape[-1], 3 if self.seed % 2 else 300)),
        }
        return functions[self.op], [lengths] * (2 if self.op == "map" else 1), None

    def _through_memory(self, device, rng):
        count = self.hints["length"] // 4 + 9
        data = rng.integers(1, 99, (2, 2 * count)).astype(np.float32)
        first, second = (ct.asarray(each, device=device) for each in data)
        return [np.array(each) for each in (first, second[count:], ct.zeros(2 * count, device=device))]

    def run(self, device, **options):
        rng = np.random.default_rng(self.seed)
        if not self.op:
            ct.jit(lambda x: x + 1, device, **options).plan(np.ones(1))
            return self._through_memory(device, rng)
        function, shapes, ids = self._program(rng)
        step, seen = ct.jit(function, [device, "reference"], **options), []
        operands = None
        for _ in range(2):
            values = [_values(rng, s, self.hints, self.hints.get("operand", 0) == i) for i, s in enumerate(shapes)]
            if self.op == "top_k" and "values" not in self.hints:
                values[0][..., -1] += 1
            operands = [_laid_out(each, self.hints.get("layout"), device) for each in values]
            indices = [] if ids is None else [ct.asarray(ids, ct.i32, device)]
            results = step(operands[0], *indices, *operands[1:])
            results = [] if results is None else results if isinstance(results, tuple) else [results]
            seen += [np.array(each) for each in (*results, *operands)]
        return seen

    def agree(self, found, wanted):
        rounded = self.function in _ROUNDED or self.hints.get("values") == "level"
        relative, absolute = (1e-4, 2e-6 if self.function in ("log", "tanh") else 0) if rounded else (0, 0)
        pairs = zip(found, wanted, strict=True)
        return all(
            np.array_equal(a, b) or np.allclose(a.astype(float), b.astype(float), relative, absolute, equal_nan=True)
            for a, b in pairs
        )
