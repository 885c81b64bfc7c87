"""The expressions of `--where`, such as `lr < 0.01 and opt = adam`. They are parsed, and never evaluated as code.

The report has the same language in JavaScript. `tests/views/expression_cases.json` holds both to the same answers.
"""

from __future__ import annotations

import datetime
import json
import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn

from hostler._core.errors import UsageError
from hostler._core.job.text import brief
from hostler._core.options.durations import parse_duration
from hostler._core.views.table.rows import Keys, Row

MAX_LENGTH, MAX_DEPTH = 2000, 20

_TOKEN = re.compile(
    r"""\s*(?:(?P<sign>[()]|[=!<>]=?)|"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<word>[^\s()=!<>'"]+))"""
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EQUALITIES = ("=", "==", "!=")
_EXAMPLE = 'write comparisons such as "lr < 0.01 and opt = adam"'
_MISSING: Any = object()

Test = Callable[[Row], bool]


class Expression(NamedTuple):
    matches: Test
    keys: list[str]  # The full keys that it names.


class _Token(NamedTuple):
    kind: str  # One of sign, word and quoted.
    text: str


def parse_expression(text: str, keys: Keys) -> Expression:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"the expression is longer than {MAX_LENGTH:,} characters: shorten it")
    parser = _Parser(_tokens(text), keys)
    matches = parser.alternatives(0)
    if parser.tokens:
        parser.refuse('"and" or "or"')
    return Expression(matches, parser.named)


def _tokens(text: str) -> list[_Token]:
    tokens, position, end = [], 0, len(text.rstrip())
    while position < end:
        if (match := _TOKEN.match(text, position)) is None:
            raise UsageError(f"a quotation is not closed: {brief(text[position:].strip())}")
        kind = str(match.lastgroup)
        tokens.append(_Token(kind if kind in ("sign", "word") else "quoted", match[kind]))
        position = match.end()
    return tokens


class _Parser:
    def __init__(self, tokens: list[_Token], keys: Keys) -> None:
        self.tokens, self._keys = tokens, keys
        self.named: list[str] = []

    def alternatives(self, depth: int) -> Test:
        if depth > MAX_DEPTH:
            raise UsageError(f"the parentheses are more than {MAX_DEPTH} deep: use fewer")
        groups = [[self._term(depth)]]
        while joint := self._take("word", "and", "or"):
            if joint == "or":
                groups.append([])
            groups[-1].append(self._term(depth))
        return lambda row: any(all(test(row) for test in group) for group in groups)

    def refuse(self, wanted: str) -> NoReturn:
        place = f'in place of "{brief(self.tokens[0].text)}"' if self.tokens else "at the end"
        raise UsageError(f"expected {wanted} {place}; {_EXAMPLE}")

    def _term(self, depth: int) -> Test:
        if self._take("sign", "("):
            inner = self.alternatives(depth + 1)
            if not self._take("sign", ")"):
                self.refuse('")"')
            return inner
        key = self._operand("a key").text
        sign = self._take("sign", *_EQUALITIES, *_ORDERS) or self.refuse("one of = != < <= > >=")
        value = self._operand("a value")
        self.named.append(self._keys.full(key))
        return _comparison(self.named[-1], sign, value)

    def _operand(self, wanted: str) -> _Token:
        if not self.tokens or self.tokens[0].kind == "sign":
            self.refuse(wanted)
        return self.tokens.pop(0)

    def _take(self, kind: str, *texts: str) -> str | None:
        if self.tokens and self.tokens[0].kind == kind and self.tokens[0].text.lower() in texts:
            return self.tokens.pop(0).text.lower()
        return None


def _comparison(key: str, sign: str, token: _Token) -> Test:
    number = _number_for(key, token.text)
    if compare := _ORDERS.get(sign):
        if number is None:
            raise UsageError(f'{sign} compares numbers, and "{brief(token.text)}" is none: use = or != for text')
        return lambda row: is_number(value := row.value(key)) and compare(value, number)
    # Only `*` is special.
    pattern = re.sub(r"([?\[])", r"[\1]", token.text) if token.kind == "word" and "*" in token.text else None

    def is_equal(value: Any) -> bool:
        if number is not None and is_number(value):
            return bool(value == number)
        if isinstance(value, bool | None):
            return token.text.lower() == json.dumps(value) or pattern == "*"
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return fnmatchcase(text, pattern) if pattern else text == token.text

    wants_equal = sign != "!="
    if key == "tag":
        return lambda row: any(map(is_equal, row.tags)) == wants_equal
    return lambda row: (value := row.value(key, _MISSING)) is not _MISSING and is_equal(value) == wants_equal


def _number_for(key: str, text: str) -> float | None:
    if key == "created":
        try:
            return datetime.datetime.fromisoformat(text).timestamp()
        except (ValueError, OverflowError):
            raise UsageError(f'"{brief(text)}" is no date: write one as 2026-01-31 or 2026-01-31T18:30') from None
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return float(parse_duration(text)) if key == "seconds" else None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
