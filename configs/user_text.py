"""Opens the text files that users write."""

import io
import json


def as_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, without a byte-order mark, and with every kind of line end as a newline."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)
