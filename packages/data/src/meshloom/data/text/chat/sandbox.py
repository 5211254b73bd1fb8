"""Runs a chat template as transformers does, in Jinja's sandbox and within limits.

transformers' own renderer is not used because it imports torch, which would cost each worker
process seconds and hundreds of megabytes. The tests compare the two on real templates.
"""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from meshloom.data.errors import DataError
from meshloom.data.text.chat.budget import GROWING, Budget, size_of_call, size_of_operation
from meshloom.data.text.rows import RowError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_JINJAS_OWN = ("_loop_vars", "_block_vars")


class _Generation(Extension):
    """Accepts `{% generation %}`. A template gives the same labels with or without the tag."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a budget for all that a template builds."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        self.budget = Budget()
        del self.globals["lipsum"]
        given: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: self._counted(name, function) for name, function in given.items()}
        self.filters.update(
            in_time=self._in_time, sized=self._sized, added=self._added, joined=self._joined
        )

    def concat(self, pieces: Iterable[str]) -> str:
        """Join what a macro or a block wrote."""
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > self.budget.limit and not self.budget.allows(size):
                raise DataError("The chat template writes text without end. Mend it.")
        self.budget.spend(size)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.budget.spend(size_of_operation(operator, left, right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        named = {key: value for key, value in kwargs.items() if key not in _JINJAS_OWN}
        if name in GROWING:
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            # The sandbox wraps `str.format`.
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            values = (subject, *args) if subject is not None else args
            values = values[::-1] if name == "join" else values
            self.budget.spend(size_of_call(name, values[0], values[1:], named))
        result = super().call(context, function, *args, **kwargs)
        if isinstance(result, Namespace):
            self.budget.count([args, named])
        elif name != "get":  # That builds nothing.
            self.budget.count(result)
        return result

    def _counted(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some a context first.

        @wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            value, rest = args[first], args[first + 1 :]
            if name in GROWING:
                value = list(value) if isinstance(value, Iterator) else value
                self.budget.spend(size_of_call(name, value, rest, kwargs))
            result = function(*args[:first], value, *rest, **kwargs)
            if result is not value:
                self.budget.count(result)
            return result

        return counted

    @jinja2.pass_context
    def _in_time(self, _context: Context, value: Any) -> Any:
        self.budget.check_time()
        return value

    @jinja2.pass_context
    def _sized(self, _context: Context, value: Any) -> Any:
        self.budget.spend(self.budget.size_of(value), 0)
        return value

    @jinja2.pass_context
    def _added(self, _context: Context, *terms: Any) -> Any:
        return self.budget.add(terms)

    @jinja2.pass_context
    def _joined(self, _context: Context, *terms: Any) -> str:
        return self.concat(map(str, terms))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The sandbox's checks take most of a template's time, and these two cases always pass them.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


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
    """A compiled template."""

    def __init__(self, source: str, date: datetime.date) -> None:
        def strftime_now(pattern: str) -> str:
            return date.strftime(pattern)

        self._environment = environment = _Environment()
        self._globals = {
            **environment.globals,
            "raise_exception": _raise_exception,
            "strftime_now": strftime_now,
            "documents": None,
        }
        try:
            tree = environment.parse(source)
            self.literals = _literals(tree)
            """All the fixed text that the template can write."""
            self.keys = {node.attr for node in tree.find_all(nodes.Getattr)}
            """Every name that the template may look up in a message."""
            self.keys.update(self.literals.split("\0"))
            tree = _Checks().visit(tree).set_environment(environment)
            self.variables = meta.find_undeclared_variables(tree) - {
                "raise_exception",
                "strftime_now",
            }
            """The variables that the template reads."""
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: "
                f"{error.message} Mend it, or set data.chat_template."
            ) from None
        except (RecursionError, SyntaxError):
            raise DataError("The chat template is nested too deeply. Flatten it.") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Return what the template writes, given `messages` and its other variables."""
        self._environment.budget.start(variables)
        # `shared` spares a copy of the globals, which is half of a small template's time.
        context = self._template.new_context({**self._globals, **variables}, shared=True)
        try:
            return self._environment.concat(self._template.root_render_func(context))
        except jinja2.exceptions.SecurityError as error:
            raise DataError(
                f"The chat template does something unsafe and was stopped: {error} "
                "Set data.chat_template to one that you trust."
            ) from None
        except DataError:
            raise
        except Exception as error:  # A template is a program: it can raise anything.
            raise RowError(f"the chat template refuses the row: {error}", "template") from None


def _literals(tree: nodes.Template) -> str:
    data = [node.data for node in tree.find_all(nodes.TemplateData)]
    constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join(data + constants)


def _filter(name: str, value: Any, *args: Any) -> nodes.Filter:
    return nodes.Filter(value, name, list(args), [], None, None, lineno=value.lineno)


class _Checks(NodeTransformer):
    """Puts a check of the budget wherever a template can repeat itself or grow a value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Add):  # One check for a whole sum is much faster.
            terms: list[nodes.Node] = []
            while isinstance(node, nodes.Add):
                terms.insert(0, node.right)
                node = node.left
            return _filter("added", *map(self.visit, [node, *terms]))
        node = super().generic_visit(node)
        if isinstance(node, nodes.Concat):
            return _filter("joined", *node.nodes)
        if isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            is_built = getattr(node, "ctx", "load") == "load" and node.find(nodes.Name)
            return _filter("sized", node) if is_built else node
        if isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef):
            node.node = _filter("sized", node.node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            check = _filter("in_time", nodes.Const(None, lineno=node.lineno))
            node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test:
            node.test = _filter("in_time", node.test)
        return node
