"""Splits JSON, JSON lines and CSV into rows. A row that cannot be read comes as a `BadRow`, and reading goes on."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rollout.long_integers import read_integer
from trainer.data import limits
from trainer.data.limits import NOT_TEXT, TOO_DEEP, BadRow, is_unicode

Located = Iterator[tuple[str, Any]]  # "line 3" or "row 3", and what is there.

_BOM = "\ufeff"  # Joining files leaves one at the start of each.
_SPACE = re.compile(r"\s*")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')  # Excel's.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise BadRow(f"an object has the key {_repeated(name for name, _ in pairs)!r} twice. Remove one.")
    return fields


def _repeated(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=read_integer)


def json_rows(file: TextIO) -> Located:
    """The content tells a list from lines, because programs write either under both suffixes."""
    number = 1
    first = file.readline(limits.MAX_ROW_CHARACTERS + 1)
    while first.isspace():
        number = number + 1
        first = file.readline(limits.MAX_ROW_CHARACTERS + 1)
    if first.lstrip().startswith("[") or first.strip() == "{":
        yield from _json_documents(first + file.read(), number)
        return
    for line_number, line in enumerate(_lines(file, first, number), number):
        if line := line.strip():
            try:
                yield f"line {line_number}", _DECODER.decode(line) if is_unicode(line) else BadRow(NOT_TEXT)
            except (ValueError, RecursionError) as error:
                yield f"line {line_number}", _bad_json(error)


def _json_documents(text: str, line: int) -> Located:
    """One list of rows, or rows that take several lines each."""
    if undecoded := re.search("[\udc80-\udcff]", text):
        yield "line " + str(line + text.count("\n", 0, undecoded.start())), BadRow(NOT_TEXT)
        return
    first_line, start = line, len(text) - len(text.lstrip())
    while start < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
            yield f"line {line}", _bad_json(error)
            return
        end = space.end() if (space := _SPACE.match(text, end)) else end
        if isinstance(value, list) and line == first_line and end == len(text):
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line, start = line + text.count("\n", start, end), end


def _bad_json(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return BadRow(f"not valid JSON ({error.msg}, column {error.colno}, near {near!r}). Mend it or remove it.")
    return BadRow(str(error))


def csv_rows(file: TextIO) -> Located:
    """Cells stay text, so `007` and `1.10` keep their spelling. An empty one is None."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    lines = _lines(file, file.readline(limits.MAX_ROW_CHARACTERS + 1), 1)
    skipped = 0
    for header in lines:
        if header.strip() and not _SEPARATOR_LINE.fullmatch(header):
            break
        skipped += 1
    else:
        return
    separator = max(",\t;|", key=header.count)
    reader = csv.reader(
        itertools.chain([header], lines), delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True
    )
    names: list[str] = []
    while True:
        first_line = skipped + reader.line_num + 1
        place = f"line {first_line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # After a stray quote, nothing says where the next row starts.
            yield place, BadRow(f'not valid CSV ({error}). Close the quote, and write a " within quotes as "".')
            return
        stripped = [cell.strip() for cell in cells]
        if not all(map(is_unicode, cells)):
            yield place, BadRow(NOT_TEXT)
            if not names:
                return
        elif not any(stripped) or stripped == names:  # Joining files repeats the header.
            continue
        elif separator == "\t" and _may_be_several_rows(cells, len(names)):
            yield place, _joined_lines(first_line, skipped + reader.line_num)
        elif names:
            yield place, _csv_row(names, cells, separator)
        elif len(set(named := list(filter(None, names := stripped)))) < len(named):
            yield place, BadRow(f"two columns are named {_repeated(named)!r}. Rename one.")
            return


def _may_be_several_rows(cells: list[str], columns: int) -> bool:
    """Much TSV has no quoting. There, a " that opens one row's cell and one that ends another's are text."""
    first, *others = "\t".join(cells).split("\n")
    return bool(others) and first.count("\t") == others[-1].count("\t") == columns - 1


def _joined_lines(first: int, last: int) -> BadRow:
    return BadRow(
        f'a " opens a cell here and closes it on line {last}, but lines {first} and {last} each read as a whole row '
        'too. If they are rows, put such a cell in double quotes and write its " as "". If not, use CSV or JSONL.'
    )


def _csv_row(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadRow:
    # pandas leaves its index, the first column, without a name.
    unnamed = [cell for name, cell in itertools.zip_longest(names[1:], cells[1:]) if not name and cell]
    if len(cells) < len(names) or any(map(str.strip, unnamed)):
        return BadRow(
            f"the row has {len(cells)} cells, but the header names {list(filter(None, names))!r:.200}. The first line "
            f"must name every column, and a cell that holds {separator!r} or a line break needs double quotes."
        )
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _lines(file: TextIO, line: str, number: int) -> Iterator[str]:
    """From `line` on. A line over the limit ends the reading, without being read to its end."""
    while line:
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise BadRow(f"Line {number} has more than {limits.MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")
        yield line.removeprefix(_BOM)
        number = number + 1
        line = file.readline(limits.MAX_ROW_CHARACTERS + 1)
