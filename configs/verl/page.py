"""The table as a page of the manual."""

import os
from collections.abc import Iterable, Iterator, Sequence

from configs.verl.answers import Acts, Answer, NoEffect, NotBuilt, spelled_out
from configs.verl.sft_table import SFT_TABLE
from configs.verl.table import TABLE

_INTRODUCTION = """\
# verl's keys

<!-- Generated from configs/verl/ by `python -m configs.generate`. -->

A key in the [key reference](keys.md) acts as it is. The keys below get one of three answers, and any other is an error
that suggests the nearest key. The first row that covers a key holds. `actor`, `ref`, `rollout` and `model` are under
`actor_rollout_ref`. [Differences from verl](verl.md) lists where results differ.
"""


def render_page() -> str:
    return "\n".join([_INTRODUCTION, *_spellings(), *_without_effect(), *_not_built(), *_supervised()]) + "\n"


def _spellings() -> Iterator[str]:
    yield "## Other spellings\n\nEach acts, with one line in the log. Two spellings that disagree are an error.\n"
    yield "| Key | Read as | Note |\n|---|---|---|"
    for answer in TABLE:
        if isinstance(answer, Acts):
            yield f"| {_keys(answer)} | {_target(answer)} | {answer.note} |"


def _target(answer: Acts) -> str:
    target = _listed(answer.to)
    return f"{target} = {_values(dict.fromkeys(answer.values.values()))}" if answer.values else target


def _without_effect() -> Iterator[str]:
    yield "\n## No effect\n\nThey cannot change results. The log lists those that are set.\n\n| Key | Why |\n|---|---|"
    for answer in TABLE:
        if isinstance(answer, NoEffect):
            yield f"| {_keys(answer)} | {_sentence(answer.why)} |"


def _not_built() -> Iterator[str]:
    yield "\n## Not built\n\nThey would change results, so the run is refused. `null` is always accepted.\n"
    yield "| Key | Also accepted | Why, or what to do |\n|---|---|---|"
    for answer in TABLE:
        if isinstance(answer, NotBuilt):
            yield f"| {_keys(answer)} | {_values(answer.off)} | {_sentence(answer.why)} |"


def _supervised() -> Iterator[str]:
    yield "\n## Supervised training\n"
    yield "In [supervised training](../how-to/sft.md), these rows come before all the others.\n"
    yield "| Key | Answer |\n|---|---|"
    for answer in SFT_TABLE:
        if isinstance(answer, Acts):
            text = f"Read as {_target(answer)}. {answer.note}".strip()
        else:
            assert isinstance(answer, NoEffect | NotBuilt)
            text = f"{'No effect' if isinstance(answer, NoEffect) else 'Refused'}: {answer.why}"
        exceptions = f"<br>but for {_listed(answer.unless)}" if answer.unless else ""
        yield f"| {_keys(answer)}{exceptions} | {text} |"


def _keys(answer: Answer) -> str:
    keys = _listed(answer.keys)
    if answer.only:
        keys += f" = {_values(answer.only)}"
    return f"{keys}<br>without {_listed(answer.without)}" if answer.without else keys


def _listed(pattern: str) -> str:
    """Keys that end alike share an entry."""
    sections_by_name: dict[str, list[str]] = {}
    for key in spelled_out(pattern):
        section, dot, name = key.removeprefix("actor_rollout_ref.").removesuffix(".*").rpartition(".")
        if key.endswith(".*"):
            name += ".*"
        sections_by_name.setdefault(name, []).append(section + dot)
    names_by_sections: dict[tuple[str, ...], list[str]] = {}
    for name, sections in sections_by_name.items():
        names_by_sections.setdefault(tuple(sections), []).append(name)
    return "<br>".join(f"`{_braced(sections)}{_braced(names)}`" for sections, names in names_by_sections.items())


def _braced(options: Sequence[str]) -> str:
    if len(options) == 1:
        return options[0]
    end = os.path.commonprefix([option[::-1] for option in options])[::-1]  # noqa: RUF071 (they are not paths)
    end = end[end.index(".") :] if "." in end else ""
    beginnings = ", ".join(option.removesuffix(end) for option in options)
    return "{" + beginnings + "}" + end


def _values(values: Iterable[object]) -> str:
    return ", ".join(f"`{str(value).lower() if isinstance(value, bool) else value}`" for value in values)


def _sentence(text: str) -> str:
    return text if text.startswith(("verl", "metrics.")) else text[0].upper() + text[1:]
