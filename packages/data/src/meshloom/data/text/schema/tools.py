"""Brings tool definitions and tool calls, in any dialect, into OpenAI's form."""

from contextlib import suppress
from typing import Any

from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.dialects import DIALECTS
from meshloom.data.text.schema.values import as_text, at_path, folded, is_missing, parse_cell

_DEFINITIONS = "|".join(d.tools.definitions for d in DIALECTS if d.tools.definitions)
# Bedrock's path leads through Anthropic's, so the longest comes first.
_SCHEMAS = "|".join(sorted({d.tools.schema for d in DIALECTS} - {""}, key=len, reverse=True))
_SCHEMA_KEYS = {folded(path.partition(".")[0]) for path in _SCHEMAS.split("|")}
_ARGUMENTS = "arguments|parameters|args|input"
_FOR_THE_SERVER = ("cache_control", "cachePoint")
_CAPITAL_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def read_tools(value: Any) -> list[Any] | None:
    """Return tool definitions. They may be bare, grouped, or JSON text at any level."""
    if is_missing(value := _parsed(value, "tools")):
        return None
    if isinstance(value, dict):
        value = value.get("tools", [value] if value else [])
    if not isinstance(value, list):
        raise RowError(f"tools is {quote(value)}, not a list; mend it")
    tools = []
    for entry in (_parsed(entry, "a tool") for entry in value):
        inner = at_path(entry, _DEFINITIONS) or entry
        tools += inner if isinstance(inner, list) else [inner]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("each tool must be a JSON object; mend the tools")
    return [_tool(tool) for tool in tools if tool.keys() - _FOR_THE_SERVER] or None


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Return one tool call or a list of them, each with its arguments as an object."""
    calls, value = [], _parsed(value, "a function call")
    for item in value if isinstance(value, list) else [value]:
        call = _parsed(item, "a function call")
        function = _parsed(at_path(call, "function"), "a function call") or call
        if not (name := at_path(function, "name")) or not isinstance(name, str):
            raise RowError(f"the tool call {quote(call)} has no function name; mend it")
        named = {"id": as_text(call["id"], "a call's id")} if call.get("id") else {}
        function = {"name": name, "arguments": _arguments(function)}
        calls.append({**named, "type": "function", "function": function})
    return calls


def calls_in(answer: Any) -> list[dict[str, Any]] | None:
    """Return the calls that make up an answer, or None if it is anything else."""
    if isinstance(answer, str) and not answer.lstrip().startswith(("[", "{")):
        return None
    with suppress(RowError):
        value = _parsed(answer, "the answer")
        calls = value if isinstance(value, list) else [value]
        if all(at_path(call, f"function.name|{_ARGUMENTS}") is not None for call in calls):
            return read_calls(calls)
    return None


def _parsed(value: Any, what: str) -> Any:
    return parse_cell(value, what) if isinstance(value, str) and value else value


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := _parsed(tool.get("function"), "a tool"), dict):
        return {**tool, "function": _function(function)}
    bare = {k: v for k, v in tool.items() if k not in _FOR_THE_SERVER}
    if bare.get("type") in ("function", "custom"):
        del bare["type"]
    return {"type": "function", "function": _function(bare)}


def _function(function: dict[str, Any]) -> dict[str, Any]:
    result = {}
    for key, value in function.items():
        if folded(key) in _SCHEMA_KEYS:
            result["parameters"] = _schema(at_path(function, _SCHEMAS))
        else:
            result[key] = _schema(value) if key == "parameters" else value
    return result


def _schema(schema: Any) -> Any:
    """Undo what tables and Gemini do to a JSON Schema: objects as text, nulls, and capitals."""
    if not isinstance(schema := _object(schema), dict):
        return schema
    result = dict(schema)
    if result.get("type") in _CAPITAL_TYPES:
        result["type"] = result["type"].lower()
    if "items" in result:
        result["items"] = _schema(result["items"])
    if isinstance(properties := _object(result.get("properties")), dict):
        result["properties"] = {k: _schema(v) for k, v in properties.items() if v is not None}
    return result


def _object(value: Any) -> Any:
    is_written = isinstance(value, str) and value.startswith("{")
    return parse_cell(value, "a tool's parameters") if is_written else value


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    if is_missing(arguments := at_path(function, _ARGUMENTS)):
        return {}
    # Or the template's `tojson` would encode it a second time.
    if not isinstance(arguments := _parsed(arguments, "a tool call's `arguments`"), dict):
        raise RowError(f"the arguments {quote(arguments)} are not a JSON object; mend them")
    return arguments
