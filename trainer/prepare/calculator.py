"""Writes the calculator recipes' questions: products of 3-digit and 2-digit numbers."""

import itertools
import random
from pathlib import Path

from trainer.prepare.rows import write_rows

SYSTEM = "You may use the calculator."
_ROWS = {"test": 48, "train": 2000}

Pairs = list[tuple[int, int]]


def prompt(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} * {b}?"}]


def dealt_pairs() -> tuple[dict[str, Pairs], Pairs]:
    """Those of each split, and the rest."""
    pairs = list(itertools.product(range(320, 1000), range(32, 100)))  # Every product has five digits.
    random.Random(0).shuffle(pairs)
    splits = {}
    for name, count in _ROWS.items():
        splits[name], pairs = pairs[:count], pairs[count:]
    return splits, pairs


def make(folder: Path) -> None:
    for name, pairs in dealt_pairs()[0].items():
        write_rows(folder / f"{name}.jsonl", "products", [(prompt(a, b), str(a * b)) for a, b in pairs])
