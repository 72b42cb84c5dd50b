"""Users' text: how their files are opened, and how it is shown."""

import io
import json
import re

from configs.secrets import masker

_CONTROL = re.compile("\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, without a byte-order mark, and with every kind of line end as a newline."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)


def printable(text: str) -> str:
    """Newlines and tabs stay. An escape sequence shows as the text \\x1b[..."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), masker().in_log(text))
