"""What a cell holds: nothing, or a value that a table has stored as text."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from rollout.long_integers import read_integer
from trainer.data import limits
from trainer.data.limits import BadRow

ABSENT = object()

_NUMPY_ITEM = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|-?\d+\.?\d*""")


def value_at(columns: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """A dot in the key leads into an object, unless a column has that very name."""
    if key in columns:
        return columns[key]
    outer, _, inner = key.partition(".")
    if isinstance(columns.get(outer), dict):
        return value_at(columns[outer], inner, default)
    return default


def missing(columns: Mapping[str, Any], name: str, fix: str) -> BadRow:
    present = [each for each, value in columns.items() if not is_blank(value)]
    state = "empty" if isinstance(columns.get(name), str) else "missing"
    return BadRow(f"the column {name!r} is {state}; the row has {present!r:.300}. {fix}")


def is_nan(value: Any) -> bool:
    """pandas' mark for a missing value."""
    return isinstance(value, float) and math.isnan(value)


def is_blank(value: Any) -> bool:
    return value is None or is_nan(value) or (isinstance(value, str) and not value.strip())


def decoded(text: str, problem: str) -> Any:
    """JSON, or the Python literal that pandas writes to a CSV cell."""
    for parse in (_json_value, _python_literal):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        limits.check_nesting(value)
        return value
    raise BadRow(f"{problem} It is {text!r:.80}.")


def _json_value(text: str) -> Any:
    return json.loads(text, parse_int=read_integer)


def _python_literal(text: str) -> Any:
    """NumPy puts no comma between the items of an array, and Python would join `['a' 'b']` into one string."""
    if "".join(_NUMPY_ITEM.sub("", text).split()) == "[]":
        return [ast.literal_eval(item) for item in _NUMPY_ITEM.findall(text)]
    return ast.literal_eval(text.replace("}\n {", "}, {"))
