"""Makes what users' code returns fit for another process and for a dump."""

import decimal
import enum
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

_MAX_NESTING = 150


def to_json_value(value: Any, depth: int = 0) -> Any:
    """NumPy and torch values become plain ones, NaN and infinity null, and anything else its text.

    So does an integer that no float can hold, since it could not be averaged.
    """
    if depth > _MAX_NESTING:
        raise ValueError(f"a value contains itself, or is nested more than {_MAX_NESTING} levels deep")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return to_json_value(value.value, depth + 1)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        whole = int(value)
        if abs(whole) > sys.float_info.max:
            return str(decimal.Decimal(whole))  # `str` itself refuses thousands of digits.
        return whole
    if isinstance(value, numbers.Real):
        return _finite(value)
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json_value(item, depth + 1) for item in value]
    return str(value)


def _finite(value: numbers.Real) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:  # A fraction can be that large.
        return None
