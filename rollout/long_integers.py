"""Reads JSON's whole numbers past the 4,300 digits at which Python refuses to read or write one."""

import sys
from decimal import Decimal

MAX_DIGITS = 100_000  # Reading takes time in the square of the digits.


class TooManyDigits(ValueError):
    pass


class LongInteger(int):
    """An int that `str` and `repr` can write, as in a message or in a user's reward function."""

    def __repr__(self) -> str:
        return str(Decimal(self))


def read_integer(digits: str) -> int:
    """For `parse_int` of `json`."""
    if len(digits) <= sys.int_info.default_max_str_digits:
        return int(digits)
    if len(digits) > MAX_DIGITS:
        raise TooManyDigits(f"a number has more than {MAX_DIGITS:,} digits. Write it as text.")
    return LongInteger(Decimal(digits))
