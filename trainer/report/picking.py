"""Which steps and groups a report shows.

Prompts are picked by a hash of their text, so the same ones come up at every step that has them.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")
MAX_STEPS = 32  # Per split.
MAX_SESSIONS = 16  # Per group.
_LATEST_STEPS = 3
_PROMPTS = 6
MAX_GROUPS = _PROMPTS + 2  # Per step.


def excerpt_folder(run_folder: Path, split: Split) -> Path:
    return run_folder / ".report" / split


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal())


def thinned(steps: Sequence[int]) -> list[int]:
    """The first, the latest, and the multiples of a power of two: a step that was left out is never wanted again."""
    stride = 1
    while len(kept := {*steps[:1], *steps[-_LATEST_STEPS:], *(s for s in steps if not s % stride)}) > MAX_STEPS:
        stride *= 2
    return sorted(kept)


def pick_groups(groups: Iterable[tuple[str, str, str, float]]) -> list[str]:
    """From each group's name, source, prompt and mean score: the best, the worst, and a few of each source in turn."""
    ranked = sorted(groups, key=lambda group: zlib.crc32(group[2].encode(errors="replace")))
    seen: dict[str, int] = defaultdict(int)
    turns = {}
    for name, source, *_ in ranked:
        turns[name], seen[source] = seen[source], seen[source] + 1
    fixed = sorted(turns, key=turns.__getitem__)[:_PROMPTS]
    extremes = [choose(ranked, key=lambda group: group[3])[0] for choose in (max, min) if ranked]
    return list(dict.fromkeys([*fixed[:1], *extremes, *fixed[1:]]))
