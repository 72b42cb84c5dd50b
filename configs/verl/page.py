"""The table as a page of the manual."""

import os
from collections.abc import Iterator

from configs.verl.answers import Acts, Answer, NoEffect, NotBuilt, spelled_out
from configs.verl.table import TABLE

_INTRODUCTION = """\
# verl's keys

<!-- Generated from configs/verl/table.py by `python -m configs.generate`. -->

A key in the [key reference](keys.md) acts as it is. The keys below get one of three answers, and any other is an error
that suggests the nearest key. The first row that covers a key holds. `actor`, `ref`, `rollout` and `model` are under
`actor_rollout_ref`. [Coming from verl](verl.md) lists the differences in results.
"""


def render_page() -> str:
    return "\n".join([_INTRODUCTION, *_sections()]) + "\n"


def _sections() -> Iterator[str]:
    yield "## Other spellings\n\nEach acts, with one line in the log. Two spellings that disagree are an error.\n"
    yield "| Key | Read as | Note |\n|---|---|---|"
    for row in (row for row in TABLE if isinstance(row, Acts)):
        values = f" = {_values(tuple(dict.fromkeys(row.values.values())))}" if row.values else ""
        yield f"| {_keys(row)} | {_listed(row.to)}{values} | {row.note} |"
    yield "\n## No effect\n\nThey cannot change results. The log lists those that are set.\n\n| Key | Why |\n|---|---|"
    yield from (f"| {_keys(row)} | {_sentence(row.why)} |" for row in TABLE if isinstance(row, NoEffect))
    yield "\n## Not built\n\nThey would change results, so the run is refused. `null` is always accepted.\n"
    yield "| Key | Also accepted | Why, or what to do |\n|---|---|---|"
    for refused in (row for row in TABLE if isinstance(row, NotBuilt)):
        yield f"| {_keys(refused)} | {_values(refused.off)} | {_sentence(refused.why)} |"


def _keys(row: Answer) -> str:
    return _listed(row.keys) + (f" = {_values(row.only)}" if row.only else "")


def _listed(pattern: str) -> str:
    """Keys that end alike share an entry."""
    sections: dict[str, list[str]] = {}
    for key in (key.removeprefix("actor_rollout_ref.") for key in spelled_out(pattern)):
        section, dot, name = key.removesuffix(".*").rpartition(".")
        sections.setdefault(f"{name}.*" if key.endswith(".*") else name, []).append(section + dot)
    names: dict[tuple[str, ...], list[str]] = {}
    for name, own in sections.items():
        names.setdefault(tuple(own), []).append(name)
    return "<br>".join(f"`{_braced(list(own))}{_braced(endings)}`" for own, endings in names.items())


def _braced(options: list[str]) -> str:
    if len(options) == 1:
        return options[0]
    end = os.path.commonprefix([option[::-1] for option in options])[::-1]  # noqa: RUF071 (they are not paths)
    end = end[end.index(".") :] if "." in end else ""
    return f"{{{', '.join(option.removesuffix(end) for option in options)}}}{end}"


def _values(values: tuple[object, ...]) -> str:
    return ", ".join(f"`{str(value).lower() if isinstance(value, bool) else value}`" for value in values)


def _sentence(text: str) -> str:
    return text if text.startswith(("verl", "metrics.")) else text[0].upper() + text[1:]
