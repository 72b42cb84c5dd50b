"""One field of a template, such as `{choices:letters}`: where its value is, and how that is written."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer.data.cells import ABSENT, decoded, is_nan, missing, value_at
from trainer.data.limits import BadRow

Labels = Mapping[str, Sequence[str]]  # The names of a ClassLabel column's classes, by the column's name.

_NAME = r"[^\W\d](?:[\w ./#-]|\([\w ]*\))*"
FIELD = re.compile(
    rf"(?P<path>{_NAME}(?:\[(?:-?\d+|{_NAME})\](?:\.{_NAME})?)*)(?P<optional>\?)?(?:[:!](?P<form>[^\s:]+))?"
)
_STEP = re.compile(r"\[([^]]+)\]|\.([^[]+)")
_INDEX = re.compile(r"-?[0-9]{1,9}")
_LETTERS = string.ascii_uppercase


class _Unfit(Exception):
    """Says what a value is, and what it should be."""


@dataclass(frozen=True)
class Field:
    path: str
    form: str | None
    is_optional: bool

    def __str__(self) -> str:
        optional = "?" if self.is_optional else ""
        form = f":{self.form}" if self.form else ""
        return f"{{{self.path}{optional}{form}}}"

    def as_optional(self) -> "Field":
        return replace(self, is_optional=True)

    def is_in(self, columns: Mapping[str, Any]) -> bool:
        """Whether the row has its column, with a value or null."""
        name = self.path.partition("[")[0]
        return _column(columns, name) is not ABSENT

    def text(self, columns: Mapping[str, Any], labels: Labels, key: str) -> str:
        """`key` is the template's."""
        try:
            value = self._value(columns)
            if value is not ABSENT and value is not None and not is_nan(value):
                return self._written(value, labels)
        except _Unfit as error:
            raise BadRow(f"{key} reads {self}, but {error}") from None
        if self.is_optional:
            return ""
        fix = f"Write {self.as_optional()} if a row may lack it, or {{{self}}} if the braces are text."
        raise missing(columns, self.path, f"{key} reads it. {fix}")

    def _value(self, columns: Mapping[str, Any]) -> Any:
        name = self.path.partition("[")[0]
        value = _column(columns, name)
        for index, inner in _STEP.findall(self.path, len(name)):
            if value is ABSENT or value is None:
                break
            if inner:
                value = value_at(value, inner, ABSENT) if isinstance(value, dict) else ABSENT
            else:
                value = _item(_collection(value), index, columns)
        return value

    def _written(self, value: Any, labels: Labels) -> str:
        if self.form:
            return FORMS[self.form](value)
        if self.path in labels:
            return labels[self.path][_place(value, len(labels[self.path]))]
        return _plain(value)


def _column(columns: Mapping[str, Any], name: str) -> Any:
    """In any case, if only one column has that name. A table holds an object as text."""
    value = value_at(columns, name, ABSENT)
    if value is not ABSENT:
        return value
    alike = [each for each in columns if each.casefold() == name.casefold()]
    if len(alike) == 1:
        return columns[alike[0]]
    outer, _, inner = name.partition(".")
    section = _column(columns, outer) if inner else None
    if isinstance(section, str) and section.lstrip().startswith("{"):
        section = decoded(section, f"the column {outer!r} is not valid JSON. Write it with json.dumps.")
    return value_at(section, inner, ABSENT) if isinstance(section, dict) else ABSENT


def _item(items: list[Any] | dict[Any, Any], index: str, columns: Mapping[str, Any]) -> Any:
    """`index` is a number, or the name of the column that holds it."""
    if _INDEX.fullmatch(index):
        is_there = isinstance(items, list) and -len(items) <= int(index) < len(items)
        return items[int(index)] if is_there else ABSENT
    chosen = _column(columns, index)
    if chosen is ABSENT or chosen is None:
        raise _Unfit(f"the row has no {index}. It has {list(columns)!r:.300}.")
    if isinstance(items, dict):
        return items.get(str(chosen), ABSENT)
    return items[_place(chosen, len(items))]


def _place(label: Any, count: int) -> int:
    """From an index or a letter. An unlabelled row often has -1, which must not mean the last."""
    text = str(label).strip().removesuffix(".0")
    place = -1
    if _INDEX.fullmatch(text):
        place = int(text)
    elif len(text) == 1:
        place = _LETTERS.find(text.upper())
    if not 0 <= place < count:
        raise _Unfit(f"the label {label!r:.80} is not one of 0 to {count - 1}, or its letter. Mend or remove the row.")
    return place


def _collection(value: Any) -> list[Any] | dict[Any, Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = decoded(value, "a cell starts like a list or an object, but is not valid JSON. Mend it.")
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return {name: item for name, item in value.items() if item is not None}  # Parquet's filler.
    raise _Unfit(f"that is {value!r:.80}, and not a list.")


def _plain(value: Any, is_inside: bool = False) -> str:
    """A list looks like JSON, but its text is not escaped, so LaTeX in it stays as it is."""
    if isinstance(value, str):
        return f'"{value}"' if is_inside else value
    if isinstance(value, list | tuple):
        return f"[{', '.join(_plain(item, is_inside=True) for item in value)}]"
    if isinstance(value, dict):
        if "role" in value and "content" in value:
            raise _Unfit("that holds messages. Name one's text, as in {prompt[0].content}, or use data.prompt_key.")
        pairs = [f'"{name}": {_plain(item, is_inside=True)}' for name, item in value.items() if item is not None]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, bytes):
        raise _Unfit("that holds bytes. For an image, write <image>, and name its column in data.image_key.")
    if value is None and not is_inside:
        raise _Unfit("one of its items is null. Mend or remove the row.")
    return "null" if value is None else str(value)


def _items(value: Any) -> list[str]:
    """An object's items keep their own labels."""
    items = _collection(value)
    if isinstance(items, dict):
        return [f"{label}. {_plain(item)}" for label, item in items.items()]
    return [_plain(item) for item in items]


def _lettered(value: Any) -> str:
    items = _collection(value)
    if isinstance(items, dict):
        raise _Unfit(f"that is an object with {list(items)!r:.100}. Name a list in it, or use :lines.")
    if len(items) > len(_LETTERS):
        raise _Unfit(f"it has {len(items)} items, and there are {len(_LETTERS)} letters. Use :lines.")
    return "\n".join(f"{letter}. {_plain(item)}" for letter, item in zip(_LETTERS, items, strict=False))


FORMS: dict[str, Callable[[Any], str]] = {
    "letters": _lettered,
    "lines": lambda value: "\n".join(_items(value)),
    "commas": lambda value: ", ".join(_items(value)),
    "letter": lambda value: _LETTERS[_place(value, len(_LETTERS))],
}
