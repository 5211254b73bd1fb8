"""Rewrites Python's and NumPy's notation as JSON. pandas and `datasets` save lists so in a CSV."""

import ast
import json
import re
import warnings

from meshloom.data.text.rows import RowError

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
      | (?P<elision>\.\.\.)
      | (?P<number>-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)
      | (?P<wrapper>(?:array|list|np\.\w++)\()
      | (?P<keyword>dtype=[\w'<>|]++|shape=\([\d, ]*+\))
      | (?P<name>(?:np\.)?[A-Za-z]++_?)
      | (?P<mark>[][(){}:,])
    )""",
    re.VERBOSE,
)
_NAMES = {"True": "true", "False": "false", "None": "null", "nan": "null"}
_NAMES |= {"np.True_": "true", "np.False_": "false"}
_CLOSING = {"[": "]", "{": "}", "(": ")"}


def python_as_json(text: str) -> str | None:
    """Return `text` as JSON, or None if it is no literal. Nothing in it is run.

    `ast.literal_eval` does not serve for the whole: NumPy writes no commas between items.
    """
    pieces, open_marks, at, end = ["["], list[str](), 0, len(text.rstrip())
    while at < end:
        if not (match := _TOKEN.match(text, at)):
            return None
        kind, at = str(match.lastgroup), match.end()
        token = match[kind]
        if kind == "elision":
            raise RowError(
                "NumPy wrote `...` in place of the middle of a long list; save the table again "
                "as Parquet or JSON Lines"
            )
        if kind == "wrapper":
            open_marks.append(token)
        elif token in ("]", "}", ")"):
            if not open_marks or _CLOSING[(opening := open_marks.pop())[-1]] != token:
                return None
            pieces += [token.replace(")", "]")] * (opening in _CLOSING)
        elif token == ":":
            pieces.append(token)
        elif token != "," and kind != "keyword":
            open_marks += [token] * (kind == "mark")
            if (value := _value(kind, token)) is None:
                return None
            pieces += [value] if pieces[-1] in ("[", "{", ":") else [",", value]
    return "".join(pieces[1:])


def _value(kind: str, token: str) -> str | None:
    if kind == "name":
        return _NAMES.get(token)
    if kind != "string":
        return token.replace("(", "[") + "0" * token.endswith(".")
    if "\\" not in token:
        return json.dumps(token[1:-1])
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(token))
    except (SyntaxError, ValueError):
        return None
