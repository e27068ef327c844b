"""Runs a function on fake tensors, which have no values, and records the ATen ops that it comes down to.

An op in the table is kept whole. Any other is decomposed if all of its parts can be run, and else left to PyTorch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

import crosstie.plugins.torch.operators  # noqa: F401
from crosstie.plugins.torch import schemas
from crosstie.plugins.torch.crossing import obstacle
from crosstie.plugins.torch.errors import supported
from crosstie.plugins.torch.rewrites import rewrite_for
from crosstie.plugins.torch.sizes import Formula, captured, leaves, nested
from crosstie.plugins.torch.steps import Buffer, Layout, Recording, Ref, Step, View
from crosstie.plugins.torch.table import Operator, find, names_of

aten = torch.ops.aten

ON_THE_HOST = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_", "random_"),
    *("_local_scalar_dense", "nonzero"),
    *("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"),
}
"""What is PyTorch's by nature, and so is not reported: drawing from its generator, and reading values for Python."""
_PURE_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention")


def record(function: Callable[..., Any], inputs: Sequence[Any], fake_mode: Any, whole: bool = True) -> Recording:
    """`whole` is inference mode, in which ops such as `linear` arrive before PyTorch takes them apart."""
    recorder = _Recorder()
    given = [recorder.add_input(each) for each in inputs]
    with (
        torch.inference_mode(whole),
        torch.no_grad(),
        fake_mode,
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        _IdleDropout(),
        recorder,
    ):
        outputs = function(*inputs)
    return Recording(given, recorder.first + recorder.steps, recorder.captured(outputs))


class _IdleDropout(TorchFunctionMode):  # type: ignore[misc]
    """Dropout that drops nothing gives the very tensor that it was given. PyTorch's decomposition makes a copy."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.nn.functional.dropout, torch.dropout):
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            if not given.get("training", given.get("train")) or given["p"] == 0:
                return given["input"]
        return function(*args, **kwargs)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.first: list[Step] = []
        """Reads of numbers from inputs. Done before all else, they split no program."""
        self._refs: dict[int, tuple[Any, Ref]] = {}
        self._symbols: set[Any] = set()
        self._decomposing: list[Any] = []

    def add_input(self, value: Any) -> Any:
        return self._new(value, is_input=True)

    def _new(self, value: Any, is_input: bool = False) -> Any:
        if not isinstance(value, torch.Tensor):
            made = captured(value)
            numbers = [made]
        else:
            supported(value.layout is torch.strided and not value.is_nested, "sparse and nested tensors")
            made = Buffer(Layout.of(value), is_input)
            numbers = [] if is_input else list(made.layout.shape)
            self._refs[id(value)] = value, Ref(made)
        self._symbols.update(each.symbol for each in numbers if isinstance(each, Formula))
        return made

    def _ref(self, tensor: Any) -> Ref:
        supported(id(tensor) in self._refs, "a tensor that is neither an input nor a result")
        return self._refs[id(tensor)][1]

    def captured(self, values: Any) -> Any:
        def one(value: Any) -> Any:
            value = self._ref(value) if isinstance(value, torch.Tensor) else captured(value)
            known = not isinstance(value, Formula) or value.expression.free_symbols <= self._symbols
            supported(known, "a size that no input gives")
            return value

        return nested(one, values)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            supported(op.name() in _PURE_CONTROL_FLOW, op.name())
            return self._left(op, args, kwargs, op.name())
        if schemas.only_describes(op):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and id(args[0]) not in self._refs:
            return self._literal(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if op.is_view:
            return self._view(op, args, kwargs)
        hindrance = self._hindrance(args, kwargs)
        operator = None if hindrance else find(op)
        if operator and (operator.when is None or operator.when(*args, **kwargs)):
            return self._ours(op, args, kwargs, operator)
        if names_of(op)[1] in ON_THE_HOST:
            return self._left(op, args, kwargs, "")
        # A composite op may give a view, whatever its schema says, so its parts count even for a type that we lack.
        for way in self._ways_to_decompose(op, composite_only=bool(hindrance)):
            if (result := self._attempt(op, way, args, kwargs)) is not NotImplemented:
                return result
        return self._left(op, args, kwargs, f"{op} {hindrance}".strip())

    def _hindrance(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        for each in leaves([args, kwargs]):
            if isinstance(each, complex):
                return "with a complex number"
            if isinstance(each, torch.Tensor):
                ref = self._ref(each)
                if found := obstacle(ref.layout) or obstacle(ref.buffer.layout):
                    return found
                if unknown := [view.op for view in ref.views if view.operator is None]:
                    return f"after {unknown[0]}"
        return ""

    def _add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[..., Any]) -> tuple[Step, Any]:
        step = Step(op, self.captured(args), self.captured(kwargs), [])
        written = schemas.written(op, args, kwargs)
        before = [Layout.of(each) for each in written]
        result = run(*args, **kwargs)
        supported(before == [Layout.of(each) for each in written], f"{op} into a tensor of another shape")
        step.writes = [self._ref(each).buffer for each in written]
        step.results = [None if id(each) in self._refs else self._new(each) for each in leaves(result)]
        self.steps.append(step)
        return step, result

    def _ours(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], operator: Operator) -> Any:
        step, result = self._add(op, args, kwargs, functools.partial(_fake, op))
        made = [each.layout for each in step.makes]
        if made and (found := obstacle(made[0])):
            step.lacking = f"{op} {found}"
            return result
        step.operator = operator
        if operator.promotes:
            compares = made[0].dtype is torch.bool and operator.promotes == 2
            step.common_type = schemas.common_type(*args[:2]) if compares else made[0].dtype
        return result

    def _left(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], lacking: str) -> Any:
        step, result = self._add(op, args, kwargs, op)
        step.lacking = lacking
        if op is aten._local_scalar_dense.default:
            (buffer,) = step.reads
            if buffer.is_input and not step.args[0].views and not any(buffer in each.writes for each in self.steps):
                self.first.append(self.steps.pop())
        return result

    def _literal(self, values: Any) -> Any:
        """As from `torch.tensor([1, 2])`."""
        op, result = aten.lift_fresh_copy.default, aten.lift_fresh.default(values)
        buffer = self._new(result)
        found = obstacle(buffer.layout)
        operator, lacking = (None, f"torch.tensor {found}") if found else (find(op), "")
        self.steps.append(Step(op, [values], {}, [buffer], operator=operator, lacking=lacking))
        return result

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if parts := rewrite_for(op) or (schemas.is_composite(op) and op.decompose):
            with self:
                return parts(*args, **kwargs)
        result = op(*args, **kwargs)
        self._extend(self._ref(args[0]), result, op, args[1:], kwargs)
        return result

    def _extend(self, ref: Ref, result: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        view = View(op, self.captured(args), self.captured(kwargs), Layout.of(result), find(op))
        self._refs[id(result)] = result, Ref(ref.buffer, (*ref.views, view))

    def _view_in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As `x.unsqueeze_(0)`, after which x stands for another view."""
        tensor, ref, twin = args[0], self._ref(args[0]), schemas.functional_twin(op)
        supported(ref.views or not ref.buffer.is_input, f"{op} on an input")
        count = tensor.numel()
        op(*args, **kwargs)
        if op is aten.resize_.default and tensor.numel() <= count:
            self._extend(ref, tensor, aten.as_strided.default, [tensor.shape, tensor.stride()], {})
        else:
            supported(twin and twin.is_view, str(op))
            self._extend(ref, tensor, twin, args[1:], kwargs)
        return tensor

    def _ways_to_decompose(self, op: Any, composite_only: bool) -> Iterator[Callable[..., Any]]:
        if op in self._decomposing:
            return
        if not composite_only and (rewrite := rewrite_for(op)):
            yield functools.partial(self._as_eager_lays_out, op, rewrite)
        if schemas.is_composite(op):
            yield op.decompose
        elif composite_only or schemas.is_random(op):
            return
        elif twin := schemas.functional_twin(op):
            yield functools.partial(_compute_then_write, op, twin)
        elif op in decomposition_table:
            yield functools.partial(self._as_eager_lays_out, op, decomposition_table[op])

    def _attempt(self, op: Any, way: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or NotImplemented with nothing recorded if a part would be left to PyTorch."""
        count, result = len(self.steps), NotImplemented
        self._decomposing.append(op)
        # Decompositions refuse a form with errors of every kind. If the call itself is wrong, the whole op says so.
        with contextlib.suppress(Exception), self:
            result = way(*args, **kwargs)
        self._decomposing.pop()
        if result is NotImplemented or any(step.lacking for step in self.steps[count:]):
            del self.steps[count:]
            return NotImplemented
        return result

    def _as_eager_lays_out(self, op: Any, parts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A decomposition's results may have other strides than the op's, or be views of its arguments."""
        found = parts(*args, **kwargs)
        if found is NotImplemented:
            return found
        with _pop_mode_temporarily():
            result = _fake(op, *args, **kwargs)
        for source, tensor in zip(leaves(found), leaves(result), strict=True):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in self._refs:
                supported(source.shape == tensor.shape and not self._hindrance([source], {}), str(op))
                copy, options = aten._to_copy.default, {"dtype": tensor.dtype}
                self.steps.append(Step(copy, [self._ref(source)], options, [self._new(tensor)], operator=find(copy)))
        return result


def _fake(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op's fake result. Called whole, a composite op takes its path for the meta device."""
    run = op.decompose if schemas.is_composite(op) else op
    if op._schema.is_mutable or not torch.is_inference_mode_enabled():
        return run(*args, **kwargs)
    # Outside inference mode, PyTorch remembers the result from when it captured the graph.
    with torch.inference_mode(False), torch.no_grad():
        return run(*args, **kwargs)


def _compute_then_write(op: Any, twin: Any, *args: Any, **kwargs: Any) -> Any:
    targets = schemas.written(op, args, kwargs)
    outs = {each.name for each in op._schema.arguments if each.is_out}
    results = leaves(twin(*args, **{name: each for name, each in kwargs.items() if name not in outs}))
    for target, result in zip(targets, results, strict=True):
        supported(target.shape == result.shape, f"{op} into a tensor of another shape")
        target.copy_(result)
    returned = targets[: len(op._schema.returns)]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
