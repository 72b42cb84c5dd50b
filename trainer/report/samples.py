"""Reads dumps or an excerpt, and shortens the picked samples to what a page can hold."""

import contextlib
import json
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.trajectory import parse_output_key
from trainer.report.picking import MAX_GROUPS, MAX_SESSIONS, pick_groups, steps_in, thinned

Line = dict[str, Any]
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
        kept = self._known[folder] = {}
        for step in thinned(steps):
            with contextlib.suppress(FileNotFoundError):  # A live run may have just thinned it out.
                key = step, (path := folder / f"{step}.jsonl").stat().st_mtime_ns
                kept[key] = known.get(key) or _read_step(path)
        return {step: samples for (step, _), samples in kept.items()}, len(steps)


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
    means = {name: sum(line["score"] or 0 for line in own) / len(own) for name, own in groups.items()}
    picked = pick_groups(
        (name, str(own[0]["data_source"]), own[0]["input"], means[name]) for name, own in groups.items()
    )
    if len(groups) <= MAX_GROUPS:  # An excerpt has been picked already.
        picked = list(dict.fromkeys([*picked, *groups]))
    chosen: list[list[Line]] = []
    size = 0
    for name in picked:
        group = _shortened(groups[name])
        size += sum(len(line["input"]) + sum(len(text) for text, _ in line["parts"]) for line in group)
        if len(chosen) < 3 or size < _CHARACTERS_PER_STEP:
            chosen.append(group)
    return StepSamples(chosen, count, unreadable)


def _shortened(group: list[Line]) -> list[Line]:
    """A session keeps its first output and its last ones, and a long text its two ends."""
    last = {line["session"]: line["index"] for line in sorted(group, key=lambda line: line["index"])}
    lines = [line for line in group if not line["index"] or last[line["session"]] - line["index"] < _MAX_OUTPUTS - 1]
    room = min(_CHARACTERS_PER_GROUP // len(lines) // 2, _CHARACTERS_PER_TEXT)
    for place, line in enumerate(lines):
        parts = line["parts"]
        if len(parts) > _PARTS:
            parts = [*parts[: _PARTS // 2], (f"[… {len(parts) - _PARTS} parts left out …]", 1), *parts[-_PARTS // 2 :]]
        if sum(len(text) for text, _ in parts) > room:
            parts = [(_cut(text, max(room // len(parts), 60)), is_inserted) for text, is_inserted in parts]
        # The page shows a group's prompt once, above all its responses.
        is_repeat = place and line["prompt"] == lines[0]["prompt"]
        line["parts"], line["input"] = (
            parts,
            "" if is_repeat else _cut(line["input"], room if place else _CHARACTERS_PER_TEXT),
        )
    return lines


def _shown(line: Line, number: int) -> Line:
    session, index = parse_output_key(str(line.get("uid", number)))
    output = line["output"]
    edges = [0, *(edge for span in line.get("inserted_spans") or () for edge in span)]
    pieces = [output[start:end] for start, end in zip(edges, [*edges[1:], len(output)], strict=True)]
    extras = {
        name: _cut(value, 200) if isinstance(value, str) else value
        for name, value in line.items()
        if name not in _NOT_EXTRAS and isinstance(value, int | float | str)
    }
    return {name: None if line.get(name) is None else _cut(str(line[name]), 1000) for name in _SHOWN} | {
        "score": None if line.get("score") is None else float(line["score"]),
        "group": session.uid,
        "session": max(session.session_id, 0),
        "index": index,
        "input": line["input"],
        "prompt": zlib.crc32(line["input"].encode(errors="replace")),
        "parts": [(piece, place % 2) for place, piece in enumerate(pieces) if piece],  # 1: not the model's.
        "extras": extras,
    }


def _cut(text: str, limit: int) -> str:
    spare = len(text) - limit
    return text if spare <= 0 else f"{text[: limit // 2]}\n[… {spare:,} characters left out …]\n{text[-limit // 2 :]}"
