"""Writes the prompts of the sentiment recipe: neutral openings of reviews, in train.jsonl and test.jsonl."""

import itertools
import random
from pathlib import Path

from trainer.prepare.rows import write_rows

OCCASIONS = ["Last night", "Yesterday", "On Sunday", "Last week", "This morning", "A year ago", "After work", "Today"]
VISITS = [
    *(f"watched the {thing}" for thing in ("movie", "sequel", "documentary", "remake", "play", "finale")),
    *(f"read the {thing}" for thing in ("novel", "script", "memoir")),
    *(f"tried the {thing}" for thing in ("game", "restaurant", "hotel")),
]
OPENINGS = [", and", ", and it was", ". The ending", ". I thought", ". To be honest,", ", but", ". It felt"]
TEST_ROWS = 64


def make(folder: Path) -> None:
    prompts = [f"{when} I {what}{opening}" for when, what, opening in itertools.product(OCCASIONS, VISITS, OPENINGS)]
    random.Random(0).shuffle(prompts)
    for name, own in [("test", prompts[:TEST_ROWS]), ("train", prompts[TEST_ROWS:])]:
        write_rows(folder / f"{name}.jsonl", "reviews", [(prompt, None) for prompt in own])
