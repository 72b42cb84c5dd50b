"""Writes the shapes recipe's data: pictures of one shape, whose colour or outline is asked for by a code letter.

Every row has the same words, so only the picture can tell the answer. `shuffled.jsonl` has the test rows with one
another's pictures, and shows what a model scores without them.
"""

from pathlib import Path

QUESTION = "<image>Which half of the picture has the red shape? Answer left or right."
ROWS = {"train": 512, "test": 64}
_SIDE = 256


def make(folder: Path) -> None:
    pass
