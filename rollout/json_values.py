"""Makes what users' code returns fit for another process and for a dump."""

import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any


def to_json_value(value: Any) -> Any:
    """NumPy and torch values become plain ones, NaN and infinity null, and anything else its text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return to_json_value(value.value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json_value(item) for item in value]
    return str(value)
