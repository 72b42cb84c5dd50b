"""Reads dumps or an excerpt, and shortens the picked samples to what a page can hold."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from trainer.report.dump_lines import IMAGE_FIELDS, INSERTED, Line, Part, cut, shown_line
from trainer.report.picking import MAX_GROUPS, MAX_SESSIONS, GroupSummary, pick_groups, steps_in, thinned
from trainer.report.thumbnails import thumbnails_of

_MIN_GROUPS = 3  # Per step, however long they are.
_MAX_OUTPUTS = 8  # Per session.
_CHARACTERS_PER_STEP = 250_000
_CHARACTERS_PER_GROUP = 80_000
_CHARACTERS_PER_TEXT = 8000
_PARTS = 40


@dataclass(frozen=True)
class StepSamples:
    groups: list[list[Line]]
    lines: int  # In the file.
    unreadable: int
    thumbnails: dict[str, str]


@dataclass
class SampleReader:
    """Reads each file once, for as long as it is shown."""

    _known: dict[Path, dict[tuple[int, int], StepSamples]] = field(default_factory=dict)

    def read(self, folder: Path, logged: Collection[int]) -> tuple[dict[int, StepSamples], int]:
        """The chosen steps, and how many there are. Files of steps that the run has not logged are another run's."""
        steps = [step for step in steps_in(folder) if step in logged]
        known = self._known.get(folder, {})
        shown = {}
        for step in thinned(steps):
            path = folder / f"{step}.jsonl"
            with contextlib.suppress(FileNotFoundError):  # A live run may have just thinned it out.
                version = (step, path.stat().st_mtime_ns)
                shown[version] = known.get(version) or _read_step(path)
        self._known[folder] = shown
        return {step: samples for (step, _), samples in shown.items()}, len(steps)


def _read_step(path: Path) -> StepSamples:
    groups: dict[str, list[Line]] = defaultdict(list)
    count = unreadable = 0
    with path.open(encoding="utf-8", errors="replace") as file:
        for text in filter(str.strip, file):
            count += 1
            try:
                line = shown_line(json.loads(text), count)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                unreadable += 1
            else:
                if line["session"] < MAX_SESSIONS:
                    groups[line["group"]].append(line)
    chosen = _chosen(groups)
    names = []
    for field_name in IMAGE_FIELDS:  # Prompts' first.
        for line in itertools.chain.from_iterable(chosen):
            names += line[field_name]
    return StepSamples(chosen, count, unreadable, thumbnails_of(names, path.parent))


def _chosen(groups: dict[str, list[Line]]) -> list[list[Line]]:
    """The picked groups, shortened, as far as they fit."""
    picked = pick_groups(_summary(name, lines) for name, lines in groups.items())
    if len(groups) <= MAX_GROUPS:  # An excerpt has been picked already.
        picked = list(dict.fromkeys([*picked, *groups]))
    chosen: list[list[Line]] = []
    size = 0
    for name in picked:
        group = _shortened(groups[name])
        size += sum(len(line["input"]) + _length(line["parts"]) + _length(line["messages"]) for line in group)
        if len(chosen) < _MIN_GROUPS or size < _CHARACTERS_PER_STEP:
            chosen.append(group)
    return chosen


def _summary(name: str, lines: list[Line]) -> GroupSummary:
    mean_score = sum(line["score"] or 0 for line in lines) / len(lines)
    prompt = "".join([lines[0]["input"], *lines[0]["prompt_images"]])
    return GroupSummary(name, str(lines[0]["data_source"]), prompt, mean_score)


def _shortened(group: list[Line]) -> list[Line]:
    """A session keeps its first output and its last ones, and a long text its two ends."""
    last = {line["session"]: line["index"] for line in sorted(group, key=lambda line: line["index"])}
    lines = [line for line in group if line["index"] == 0 or last[line["session"]] - line["index"] < _MAX_OUTPUTS - 1]
    room = min(_CHARACTERS_PER_GROUP // len(lines) // 2, _CHARACTERS_PER_TEXT)
    for line in lines:
        line["parts"] = _shortened_parts(line["parts"], room)
        line["messages"] = _shortened_parts(line["messages"], room)
    first, *others = lines
    first["input"] = cut(first["input"], _CHARACTERS_PER_TEXT)
    for line in others:
        # The page shows a group's prompt once, above all its responses.
        line["input"] = "" if line["prompt"] == first["prompt"] else cut(line["input"], room)
    return lines


def _shortened_parts(parts: list[Part], room: int) -> list[Part]:
    if len(parts) > _PARTS:
        gap = (f"[… {len(parts) - _PARTS} parts left out …]", INSERTED)
        parts = [*parts[: _PARTS // 2], gap, *parts[-_PARTS // 2 :]]
    if _length(parts) <= room:
        return parts
    limit = max(room // len(parts), 60)
    return [(cut(text, limit), kind) for text, kind in parts]


def _length(parts: list[Part]) -> int:
    return sum(len(text) for text, _ in parts)
