"""Runs a chat template as transformers does, in Jinja's sandbox and within limits.

transformers' own renderer is not used because it imports torch, which would cost each worker
process seconds and hundreds of megabytes. The tests compare the two on real templates.
"""

import datetime
import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshloom.data.errors import DataError
from meshloom.data.text import limits
from meshloom.data.text.rows import RowError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_MAX_INTEGER_BITS = 4096


class _Generation(Extension):
    """Accepts `{% generation %}`. A template gives the same labels with or without the tag."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_huge(operator, left, right):
            raise DataError(f"The chat template builds a huge value with `{operator}`. Mend it.")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The sandbox's checks take most of a template's time, and these two cases always pass them.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _is_huge(operator: str, left: Any, right: Any) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length()
        return bits > _MAX_INTEGER_BITS
    count, items = (left, right) if isinstance(left, int) else (right, left)
    if isinstance(count, int) and isinstance(items, str | list | tuple):
        return count * len(items) > limits.MAX_RENDERED_CHARS
    return False


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Sandbox:
    """A compiled template. `variables` are the special tokens and the user's options."""

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime.date) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters.update(tojson=_to_json, in_time=self._in_time)
        self._deadline = float("inf")
        self._variables = {
            **environment.globals,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: date.strftime(pattern),
            "documents": None,
            **variables,
        }
        try:
            tree = environment.parse(source)
            self.literals = _literals(tree)
            self._template = environment.from_string(_with_time_checks(tree, environment))
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: "
                f"{error.message} Mend it, or set data.chat_template."
            ) from None
        except (RecursionError, SyntaxError):
            raise DataError("The chat template is nested too deeply. Flatten it.") from None

    def render(self, messages: list[Any], tools: list[Any] | None, prompt: bool = False) -> str:
        """Return the text of a conversation; with `prompt`, up to where a reply would start."""
        self._deadline = time.thread_time() + limits.MAX_RENDER_SECONDS
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        # `shared` spares the copy of the globals that is half of a small template's time.
        context = self._template.new_context({**self._variables, **given}, shared=True)
        pieces, size = [], 0
        try:
            for piece in self._template.root_render_func(context):
                pieces.append(piece)
                size += len(piece)
                if size > limits.MAX_RENDERED_CHARS:
                    raise DataError("The chat template writes text without end. Mend it.")
        except jinja2.exceptions.SecurityError as error:
            raise DataError(
                f"The chat template does something unsafe and was stopped: {error} "
                "Set data.chat_template to one that you trust."
            ) from None
        except DataError:
            raise
        except Exception as error:  # A template is a program: it can raise anything.
            raise RowError(f"the chat template refuses the row: {error}", "template") from None
        return "".join(pieces)

    @jinja2.pass_context  # Keeps the compiler from evaluating the check once and for all.
    def _in_time(self, _context: Context, value: Any) -> Any:
        if time.thread_time() > self._deadline:
            raise DataError(
                f"The chat template ran past its limit of {limits.MAX_RENDER_SECONDS:g} s "
                "on one row. Mend its loops, or split the row."
            )
        return value


def _literals(tree: nodes.Template) -> str:
    """Return all the fixed text that the template can write."""
    data = [node.data for node in tree.find_all(nodes.TemplateData)]
    constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join(data + constants)


def _with_time_checks(tree: nodes.Template, environment: jinja2.Environment) -> nodes.Template:
    """Look at the clock wherever a template can repeat itself: at each loop and macro."""

    def checked(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "in_time", [], [], None, None, lineno=value.lineno)

    for loop in list(tree.find_all(nodes.For)):
        loop.iter = checked(loop.iter)  # type: ignore[arg-type]
    for macro in list(tree.find_all(nodes.Macro)):
        check = checked(nodes.Const(None, lineno=macro.lineno))
        macro.body.insert(0, nodes.ExprStmt(check, lineno=macro.lineno))
    tree.set_environment(environment)
    return tree
