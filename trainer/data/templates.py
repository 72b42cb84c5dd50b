"""Fills a template with a row's columns. It is one pass, so braces in a row's text stay text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from configs.errors import LockstepError
from trainer.data.fields import FIELD, FORMS, Field, Labels
from trainer.data.limits import BadRow

_SPECIAL = re.compile(
    r"\{\{(?P<doubled>(?:[^{}]|\{[^{}]*\})*?)\}\}"
    r"|(?:\\[a-zA-Z]{2,}|\^)(?P<arguments>(?:\{[^{}]*\})+)"  # As in \boxed{answer}, \frac{a}{b} and x^{n}.
    r"|\{(?P<single>[^{}]*)\}"
)
_BRACED = re.compile(r"\{([^{}]*)\}")


class Filled(NamedTuple):
    text: str
    values: tuple[str, ...]  # Of the fields, in the order of their names, which the template's wording does not change.


class Template:
    def __init__(self, text: str, key: str) -> None:
        self.text = text
        self.key = key
        self._doubtful: list[str] = []  # In braces that are text, unless a column has that name.
        self._pieces = list(self._parse(text))
        self._fields = list(dict.fromkeys(piece for piece in self._pieces if isinstance(piece, Field)))
        self.fields_by_name = sorted(self._fields, key=str)
        if not self._fields and "{{" in text:
            raise LockstepError(f"{key} reads no column, as doubled braces are text. Write a column as {{name}}.")

    @property
    def paths(self) -> set[str | None]:
        return {field.path for field in self._fields}

    @property
    def optional_fields(self) -> list[Field]:
        return [field for field in self._fields if field.is_optional]

    def fill(self, columns: Mapping[str, Any], labels: Labels) -> Filled:
        for name in self._doubtful:
            if name in columns:
                raise BadRow(
                    f"in {self.key}, the braces around {name} could be text, or that column. "
                    f"Write {{{{{name}}}}} for the text, or {{{{{{{name}}}}}}} for the column's value within braces."
                )
        values = {field: field.text(columns, labels, self.key) for field in self._fields}
        if values and not any(value.strip() for value in values.values()):
            raise BadRow(f"all that {self.key} reads is empty. Fill it in, or remove the row.")
        texts = [values[piece] if isinstance(piece, Field) else piece for piece in self._pieces]
        return Filled("".join(texts), tuple(values[field] for field in self.fields_by_name))

    def _parse(self, text: str) -> Iterator[str | Field]:
        end = 0
        for found in _SPECIAL.finditer(text):
            yield text[end : found.start()]
            end = found.end()
            if found["doubled"] is not None:
                yield "{"
                yield from self._parse(found["doubled"])
                yield "}"
            elif found["arguments"]:
                self._doubtful += filter(None, _BRACED.findall(found["arguments"]))
                yield found[0]
            else:
                yield self._field(found["single"]) or found[0]
        yield text[end:]

    def _field(self, inside: str) -> Field | None:
        parts = FIELD.fullmatch(inside.strip())
        if not parts:
            return None
        if parts["form"] and parts["form"] not in FORMS:
            raise LockstepError(
                f"{self.key}: {{{inside}}} must end in one of :{', :'.join(FORMS)}, or in none. "
                f"If it is text, write {{{{{inside}}}}}."
            )
        return Field(parts["path"], parts["form"], bool(parts["optional"]))
