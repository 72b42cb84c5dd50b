"""Splits JSON, JSON lines and CSV into rows. A row that cannot be read comes as a `BadRow`, and reading goes on."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from rollout.long_integers import read_integer
from trainer.data import limits
from trainer.data.limits import NOT_TEXT, TOO_DEEP, BadRow, is_unicode

Located = Iterator[tuple[str, Any]]  # "line 3" or "row 3", and what is there.

_BOM = "\ufeff"  # Joining files leaves one at the start of each.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_SPACE = re.compile(r"\S")
_SEPARATORS = ",\t;|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')  # Excel's.


def json_rows(file: TextIO) -> Located:
    """The content tells a list from lines, because programs write either under both suffixes."""
    line_number = 1
    line = _read_line(file)
    while line.isspace():
        line_number += 1
        line = _read_line(file)
    if line.lstrip().startswith("[") or line.strip() == "{":
        yield from _json_documents(line + file.read(), line_number)
    else:
        yield from _json_lines(_lines_from(line, line_number, file), line_number)


def _json_lines(lines: Iterable[str], first_line: int) -> Located:
    for line_number, line in enumerate(lines, first_line):
        if line.strip():
            yield f"line {line_number}", _json_row(line.strip())


def _json_row(line: str) -> Any:
    if not is_unicode(line):
        return BadRow(NOT_TEXT)
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return _bad_json(error)


def _json_documents(text: str, first_line: int) -> Located:
    """One list of rows, or rows that take several lines each."""
    if undecoded := _UNDECODED_BYTE.search(text):
        line_number = first_line + text.count("\n", 0, undecoded.start())
        yield f"line {line_number}", BadRow(NOT_TEXT)
        return
    line_number = first_line
    start = _after_space(text, 0)
    while start < len(text):
        try:
            document, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError):
                line_number = first_line + error.lineno - 1
            yield f"line {line_number}", _bad_json(error)
            return
        next_start = _after_space(text, end)
        is_whole_file = line_number == first_line and next_start == len(text)
        if is_whole_file and isinstance(document, list):
            for row_number, row in enumerate(document, 1):
                yield f"row {row_number}", row
        else:
            yield f"line {line_number}", document
        line_number += text.count("\n", start, next_start)
        start = next_start


def _after_space(text: str, start: int) -> int:
    visible = _NOT_SPACE.search(text, start)
    return visible.start() if visible else len(text)


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = _commonest(name for name, _ in pairs)
        raise BadRow(f"an object has the key {repeated!r} twice. Remove one.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys, parse_int=read_integer)


def _bad_json(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return BadRow(f"not valid JSON ({error.msg}, column {error.colno}, near {near!r}). Mend it or remove it.")
    return BadRow(str(error))


class _Cells(NamedTuple):
    """A row or the header. With quotes, it may take several lines."""

    texts: list[str]
    first_line: int
    last_line: int
    problem: BadRow | None = None


def csv_rows(file: TextIO) -> Located:
    """Cells stay text, so `007` and `1.10` keep their spelling. An empty one is None."""
    lines = _lines_from(_read_line(file), 1, file)
    header, lines_before = _find_header(lines)
    separator = max(_SEPARATORS, key=header.count)
    names: list[str] = []
    for cells in _split_into_cells(header, lines, separator, lines_before):
        place = f"line {cells.first_line}"
        stripped = [text.strip() for text in cells.texts]
        if cells.problem:
            yield place, cells.problem
            if not names:
                return
        elif not any(stripped) or stripped == names:  # Joining files repeats the header.
            continue
        elif separator == "\t" and _may_be_several_rows(cells.texts, len(names)):
            yield place, _joined_lines(cells.first_line, cells.last_line)
        elif names:
            yield place, _csv_row(names, cells.texts, separator)
        elif problem := _problem_of_header(stripped):
            yield place, problem
            return
        else:
            names = stripped


def _find_header(lines: Iterator[str]) -> tuple[str, int]:
    """Its line, which is empty if there is none, and the number of lines before it."""
    for lines_before, line in enumerate(lines):
        if line.strip() and not _SEPARATOR_LINE.fullmatch(line):
            return line, lines_before
    return "", 0


def _split_into_cells(header: str, lines: Iterator[str], separator: str, lines_before: int) -> Iterator[_Cells]:
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    is_spaced = f"{separator} " in header
    reader = csv.reader(itertools.chain([header], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    first_line = lines_before + 1
    try:
        for texts in reader:
            last_line = lines_before + reader.line_num
            problem = None if all(map(is_unicode, texts)) else BadRow(NOT_TEXT)
            yield _Cells(texts, first_line, last_line, problem)
            first_line = last_line + 1
    except csv.Error as error:  # After a stray quote, nothing says where the next row starts.
        problem = BadRow(f'not valid CSV ({error}). Close the quote, and write a " within quotes as "".')
        yield _Cells([], first_line, first_line, problem)


def _problem_of_header(names: list[str]) -> BadRow | None:
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        return BadRow(f"two columns are named {_commonest(named)!r}. Rename one.")
    return None


def _may_be_several_rows(cells: list[str], columns: int) -> bool:
    """Much TSV has no quoting. There, a " that opens one row's cell and one that ends another's are text."""
    lines = "\t".join(cells).split("\n")
    tabs_in_a_row = columns - 1
    return len(lines) > 1 and lines[0].count("\t") == tabs_in_a_row and lines[-1].count("\t") == tabs_in_a_row


def _joined_lines(first: int, last: int) -> BadRow:
    return BadRow(
        f'a " opens a cell here and closes it on line {last}, but lines {first} and {last} each read as a whole row '
        'too. If they are rows, put such a cell in double quotes and write its " as "". If not, use CSV or JSONL.'
    )


def _csv_row(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadRow:
    # pandas leaves its index, the first column, without a name.
    after_the_first = itertools.zip_longest(names[1:], cells[1:], fillvalue="")
    has_unnamed_cell = any(cell.strip() and not name for name, cell in after_the_first)
    if len(cells) < len(names) or has_unnamed_cell:
        named = [name for name in names if name]
        return BadRow(
            f"the row has {len(cells)} cells, but the header names {named!r:.200}. The first line "
            f"must name every column, and a cell that holds {separator!r} or a line break needs double quotes."
        )
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _commonest(names: Iterable[str]) -> str:
    [(name, _)] = Counter(names).most_common(1)
    return name


def _read_line(file: TextIO) -> str:
    """A line over the limit is not read to its end."""
    return file.readline(limits.MAX_ROW_CHARACTERS + 1)


def _lines_from(line: str, line_number: int, file: TextIO) -> Iterator[str]:
    """The line that was read last, and the rest of the file. A line over the limit ends the reading."""
    while line:
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise BadRow(
                f"Line {line_number} has more than {limits.MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
            )
        yield line.removeprefix(_BOM)
        line_number += 1
        line = _read_line(file)
