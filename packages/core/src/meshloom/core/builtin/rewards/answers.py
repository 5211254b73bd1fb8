"""Find the final answer of a worked solution, and compare two answers as mathematics."""

import re
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?<![\d.]){_DIGITS}(?:/\d+)?")
_DECORATED = re.compile(rf"[\s*$€£]*(?:\\\$)?({_NUMBER.pattern})[\s*$.]*(?:\\?%)?[\s*$.]*")
_WORD = re.compile(r"(?<![\\\w{])(?!sqrt|sin|cos|tan|log|exp)[^\W\d_]{3,}")
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}")
_UNIT = re.compile(rf"(?<=\S)\s*(?:{_TEXT.pattern}(?:\^\{{?\d\}}?)?|\^\{{?\\circ\}}?)$")
_COUNTED = re.compile(rf"{_DECORATED.pattern}\s{_WORD.pattern}")
_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{4}"
_MOMENT = re.compile(rf"{_DATE}|\d\d?(?::\d\d)+")
_COMPOUND = re.compile(rf"\W*({_DATE}|\d+(?:\.\d+)?(?::\d+(?:\.\d+)?)+)(?:[ap]m)?\W*")
"""A word that is a date, a time or a ratio."""
_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"\d[\s$*~\\,]*({'|'.join(_POWERS)})s?\b", re.IGNORECASE | re.ASCII)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"####[ \t]*(\S.*)")
_LONGEST, _SECONDS = 500, 5


def of_reply(text: str) -> str:
    """Return what is marked as the final answer, or else the last number, or else all the text."""
    return _marked(text) or _last_number(text) or text


def of_reference(text: str) -> str:
    """The same for a row's own answer, which may be a bare expression such as `x + 1`."""
    is_prose = len(_WORD.findall(_TEXT.sub("", text))) > 1
    return _marked(text) or (is_prose and _last_number(text)) or text


def _last_number(text: str) -> str | None:
    """A number within a formula, such as a fraction's lower half, stands for the formula."""
    words = text.replace("\N{MINUS SIGN}", "-").split()
    for after, word in pairwise(["", *reversed(words)]):
        if compound := _COMPOUND.fullmatch(word.rpartition("=")[2]):
            return compound[1]
        if numbers := _NUMBER.findall(word):
            formula = re.sub(r"\\[()\[\]]|\$", "", word.rpartition("=")[2]).rstrip(".,;")
            if re.search(r"[{^]|\w\(", formula):
                return formula
            scaled = _SCALED.search(f"{word} {after}")
            return f"{numbers[-1]} {scaled[1]}" if scaled else str(numbers[-1])
    return None


def _marked(text: str) -> str | None:
    marks = [(found.end(), _braced(text, found.end())) for found in [*_BOX.finditer(text)][-2:]]
    for found in _HASHES.finditer(text):
        line = found[1]
        if not _WORD.search(line) or _COUNTED.match(line):
            marks.append((found.start(), line))
        elif not text[found.end() :].strip():  # any other is a heading in Markdown
            marks.append((found.start(), _last_number(line) or line))
    return max((mark for mark in marks if mark[1]), default=(0, None))[1]


def _braced(text: str, start: int) -> str | None:
    depth = 1
    for brace in re.finditer("[{}]", text[start : start + _LONGEST]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    return None


def are_equal(found: str, wanted: str) -> bool:
    """Plain numbers and words are compared here, and expressions by Math-Verify."""
    scales = _scale(found := found[: _LONGEST + 1]), _scale(wanted)
    found, wanted = _bare(found), _bare(wanted)
    if (one := _number(found)) is not None and (other := _number(wanted)) is not None:
        # "5 million" is also 5, since the question may ask for millions.
        return one * scales[0] == other * scales[1] or (one == other and 1 in scales)
    if found.casefold() == wanted.casefold() and (found == wanted or _WORD.search(wanted)):
        return bool(found)
    # As a difference or a quotient, two dates or times could be equal.
    if _MOMENT.fullmatch(found) and _MOMENT.fullmatch(wanted):
        own, right = ([*map(int, re.split(r"\D", one))] for one in (found, wanted))
        return own == right
    # As products of letters, two words would equal whenever one is an anagram of the other.
    if len(found) > _LONGEST or _WORD.search(found) or _WORD.search(wanted):
        return False
    import math_verify

    # Its limit is an alarm, which only the main thread can set.
    limit = _SECONDS if threading.current_thread() is threading.main_thread() else None
    gold, given = (math_verify.parse(f"${one}$", parsing_timeout=limit) for one in (wanted, found))
    return bool(math_verify.verify(gold, given, timeout_seconds=limit))


def _bare(answer: str) -> str:
    """An answer without its unit and its markup."""
    answer = _TEXT.sub(r"\1", _UNIT.sub("", answer.strip().rstrip(".").strip("*$ "))).strip()
    return counted[1] if (counted := _COUNTED.match(answer)) else answer


def _scale(answer: str) -> int:
    scaled = _SCALED.search(_TEXT.sub(r"\1", answer))
    return int(10 ** _POWERS[scaled[1].lower()]) if scaled else 1


def _number(text: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if found := _DECORATED.fullmatch(text.replace("{,}", ",")):
            return Fraction(re.sub("[,$]", "", found[1]))
    return None
