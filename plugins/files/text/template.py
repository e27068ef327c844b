"""Renders a chat template, which is a program that came with the model, in a sandbox and within limits."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from crosstie.plugins.files.errors import ModelFileError, PromptError

MAX_SECONDS = 2.0
"""Of processor time, for one rendering."""
MAX_LENGTH = 2**24
"""Of the result, and of any text or list that the template keeps."""
MAX_TEMPLATE_LENGTH = 2**18
_MAX_BITS = 2**10

_deadline: ContextVar[float] = ContextVar("deadline")


class ChatTemplate:
    """It offers what transformers offers to templates."""

    def __init__(self, text: str, source: str) -> None:
        self._source = source
        if len(text) > MAX_TEMPLATE_LENGTH:
            raise ModelFileError(f"the chat template of {source} is longer than {MAX_TEMPLATE_LENGTH:,} characters")
        sandbox = _Sandbox()
        try:
            self._template = sandbox.from_string(_AddLimits().visit(sandbox.parse(text)).set_environment(sandbox))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ModelFileError(f"the chat template of {source} is not valid: {error}; use raw text") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        pieces, length = [], 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                length += len(piece)
                _check_limits(length)
        except PromptError:
            raise
        except SecurityError as error:
            raise ModelFileError(f"the chat template of {self._source} was stopped by its sandbox: {error}") from None
        except Exception as error:
            raise PromptError(f"the chat template of {self._source} failed on this conversation: {error}") from None
        return "".join(pieces)


def _check_limits(length: int = 0) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"it made a value longer than {MAX_LENGTH:,}")
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} s")


# Filters that take the context are never folded into constants while the template compiles.
@pass_context
def _checked(context: Context, value: Any) -> Any:
    _check_limits(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@pass_context
def _checked_items(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return (_checked(context, item) for item in items)


class _AddLimits(NodeTransformer):
    """A template repeats work only through loops and calls, and keeps results only through them and `set`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = nodes.Filter(node.iter, "_checked_items", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        node.node = nodes.Filter(node.node, "_checked", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
        self.filters |= {"tojson": _to_json, "_checked": _checked, "_checked_items": _checked_items}
        self.globals = {name: self.globals[name] for name in ("range", "dict", "namespace")}
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            _checked(context, argument)
        return _checked(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise SecurityError(f"it made a number of more than {_MAX_BITS:,} bits")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, Sized) and isinstance(count, int):
                _check_limits(len(sequence) * count)
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reached for {attribute!r} of a {type(obj).__name__}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    allowed = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _refuse(message: object) -> NoReturn:
    raise PromptError(f"the model's chat template refuses this conversation: {message}")
