"""How large and how deep a row may be. The limits are far above real use, and stop a wrong file early."""

from typing import Any

MAX_ROW_CHARACTERS = 256_000_000  # The test cases of one programming problem can take tens of millions.
MAX_PROMPT_CHARACTERS = 16_000_000
MAX_NESTING = 100
MAX_EXTRA_INFO_FIELDS = 1000  # Every row gets the fields of all rows.

TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it."
NOT_TEXT = "not UTF-8 text. Save the file as UTF-8."


class BadRow(ValueError):
    """Says what is wrong and the fix. Whoever catches it adds the file and the line."""


def check_size(size: int) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise BadRow(f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Shorten it or remove it.")


def check_nesting(value: Any) -> None:
    size_of(value)


def size_of(value: Any, depth: int = 1) -> int:
    """Characters of text, and one for any other value. It refuses what is too deep to copy or to send."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    items = value.values() if isinstance(value, dict) else value
    size = 0
    for item in items:
        if type(item) is str:  # Most items are, and this saves a call for each.
            size += len(item)
        else:
            size += size_of(item, depth + 1)
    return size


def is_unicode(text: str) -> bool:
    """False for a lone surrogate: half an escaped emoji, or the stand-in for a byte that could not be decoded."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
