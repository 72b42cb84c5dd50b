"""Reads dumps or an excerpt, and shortens the picked samples to what a page can hold."""

import contextlib
import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.trajectory import parse_output_key
from trainer.report.picking import MAX_GROUPS, MAX_SESSIONS, GroupSummary, pick_groups, steps_in, thinned

Line = dict[str, Any]
Part = tuple[str, int]  # A piece of a response, with 1 if the model did not write it.
_MIN_GROUPS = 3  # Per step, however long they are.
_MAX_OUTPUTS = 8  # Per session.
_CHARACTERS_PER_STEP = 250_000
_CHARACTERS_PER_GROUP = 80_000
_CHARACTERS_PER_TEXT = 8000
_PARTS = 40
_SHOWN = ("uid", "gts", "score", "data_source", "stop_reason", "error", "reward_error")
_NOT_EXTRAS = {*_SHOWN, "input", "output", "reward", "reward_truncated", "step", "is_final", "format_version"}


@dataclass(frozen=True)
class StepSamples:
    groups: list[list[Line]]
    lines: int  # In the file.
    unreadable: int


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
                line = _shown(json.loads(text), count)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                unreadable += 1
            else:
                if line["session"] < MAX_SESSIONS:
                    groups[line["group"]].append(line)
    return StepSamples(_chosen(groups), count, unreadable)


def _chosen(groups: dict[str, list[Line]]) -> list[list[Line]]:
    """The picked groups, shortened, as far as they fit."""
    picked = pick_groups(_summary(name, lines) for name, lines in groups.items())
    if len(groups) <= MAX_GROUPS:  # An excerpt has been picked already.
        picked = list(dict.fromkeys([*picked, *groups]))
    chosen: list[list[Line]] = []
    size = 0
    for name in picked:
        group = _shortened(groups[name])
        size += sum(len(line["input"]) + _length(line["parts"]) for line in group)
        if len(chosen) < _MIN_GROUPS or size < _CHARACTERS_PER_STEP:
            chosen.append(group)
    return chosen


def _summary(name: str, lines: list[Line]) -> GroupSummary:
    mean_score = sum(line["score"] or 0 for line in lines) / len(lines)
    return GroupSummary(name, str(lines[0]["data_source"]), lines[0]["input"], mean_score)


def _shortened(group: list[Line]) -> list[Line]:
    """A session keeps its first output and its last ones, and a long text its two ends."""
    last = {line["session"]: line["index"] for line in sorted(group, key=lambda line: line["index"])}
    lines = [line for line in group if line["index"] == 0 or last[line["session"]] - line["index"] < _MAX_OUTPUTS - 1]
    room = min(_CHARACTERS_PER_GROUP // len(lines) // 2, _CHARACTERS_PER_TEXT)
    for line in lines:
        line["parts"] = _shortened_parts(line["parts"], room)
    first, *others = lines
    first["input"] = _cut(first["input"], _CHARACTERS_PER_TEXT)
    for line in others:
        # The page shows a group's prompt once, above all its responses.
        line["input"] = "" if line["prompt"] == first["prompt"] else _cut(line["input"], room)
    return lines


def _shortened_parts(parts: list[Part], room: int) -> list[Part]:
    if len(parts) > _PARTS:
        gap = (f"[… {len(parts) - _PARTS} parts left out …]", 1)
        parts = [*parts[: _PARTS // 2], gap, *parts[-_PARTS // 2 :]]
    if _length(parts) <= room:
        return parts
    limit = max(room // len(parts), 60)
    return [(_cut(text, limit), is_inserted) for text, is_inserted in parts]


def _length(parts: list[Part]) -> int:
    return sum(len(text) for text, _ in parts)


def _shown(line: Line, number: int) -> Line:
    session, index = parse_output_key(str(line.get("uid", number)))
    texts = {name: None if line.get(name) is None else _cut(str(line[name]), 1000) for name in _SHOWN}
    return {
        **texts,
        "score": None if line.get("score") is None else float(line["score"]),
        "group": session.uid,
        "session": max(session.session_id, 0),
        "index": index,
        "input": line["input"],
        "prompt": zlib.crc32(line["input"].encode(errors="replace")),
        "parts": _parts(line["output"], line.get("inserted_spans") or []),
        "extras": _extras(line),
    }


def _parts(output: str, inserted_spans: list[list[int]]) -> list[Part]:
    edges = [0, *itertools.chain.from_iterable(inserted_spans), len(output)]
    pieces = [output[start:end] for start, end in itertools.pairwise(edges)]
    return [(piece, place % 2) for place, piece in enumerate(pieces) if piece]


def _extras(line: Line) -> dict[str, str | float]:
    extras: dict[str, str | float] = {}
    for name, value in line.items():
        if name in _NOT_EXTRAS:
            continue
        if isinstance(value, str):
            extras[name] = _cut(value, 200)
        elif isinstance(value, int | float):
            extras[name] = value
    return extras


def _cut(text: str, limit: int) -> str:
    spare = len(text) - limit
    if spare <= 0:
        return text
    return f"{text[: limit // 2]}\n[… {spare:,} characters left out …]\n{text[-limit // 2 :]}"
