"""Which steps and groups a report shows.

Prompts are picked by a hash of their text, so the same ones come up at every step that has them.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")
MAX_STEPS = 32  # Per split.
MAX_SESSIONS = 16  # Per group.
_LATEST_STEPS = 3
_PROMPTS = 6
MAX_GROUPS = _PROMPTS + 2  # Per step.


class GroupSummary(NamedTuple):
    name: str
    source: str
    prompt: str
    mean_score: float


def excerpt_folder(run_folder: Path, split: Split) -> Path:
    return run_folder / ".report" / split


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal())


def thinned(steps: Sequence[int]) -> list[int]:
    """The first, the latest, and the multiples of a power of two: a step that was left out is never wanted again."""
    ends = {*steps[:1], *steps[-_LATEST_STEPS:]}
    stride = 1
    while True:
        shown = ends | {step for step in steps if step % stride == 0}
        if len(shown) <= MAX_STEPS:
            return sorted(shown)
        stride *= 2


def pick_groups(groups: Iterable[GroupSummary]) -> list[str]:
    """The names of the best, the worst, and a few of each source in turn."""
    ranked = sorted(groups, key=lambda group: zlib.crc32(group.prompt.encode(errors="replace")))
    if not ranked:
        return []
    seen: Counter[str] = Counter()
    place_in_source = {}
    for group in ranked:
        place_in_source[group.name] = seen[group.source]
        seen[group.source] += 1
    first, *others = sorted(place_in_source, key=lambda name: place_in_source[name])[:_PROMPTS]
    best = max(ranked, key=lambda group: group.mean_score)
    worst = min(ranked, key=lambda group: group.mean_score)
    return list(dict.fromkeys([first, best.name, worst.name, *others]))
