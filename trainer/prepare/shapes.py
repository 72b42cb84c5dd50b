"""Writes the shapes recipe's data: pictures of one or two circles, and as many of four to six.

Every row has the same words, so only its picture tells the answer. `shuffled.jsonl` has the test rows with one
another's pictures, and shows what a model scores when they tell nothing.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from trainer.prepare.rows import asking, row_of

QUESTION = "<image>Are there more than three circles?"
ROWS = {"train": 512, "test": 64}
_CELL = 86  # A picture has three by three, each with at most one circle.
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def make(folder: Path) -> None:
    draws = random.Random(0)
    (folder / "images").mkdir()
    for split, count in ROWS.items():
        answers = ["yes", "no"] * (count // 2)
        paths = [f"images/{split}-{index}.png" for index in range(count)]
        for answer, path in zip(answers, paths, strict=True):
            _picture(answer, draws).save(folder / path)
        _write(folder / f"{split}.jsonl", "shapes", answers, paths)
        if split == "test":
            _write(folder / "shuffled.jsonl", "shuffled", answers, _shuffled(paths, draws))


def _shuffled(paths: Sequence[str], draws: random.Random) -> list[str]:
    """Exactly half of the rows get a picture of their own answer. By chance it could be far from half."""
    yes, no = (draws.sample(paths[first::2], len(paths) // 2) for first in (0, 1))
    return [(yes if place % 4 in (0, 3) else no).pop() for place in range(len(paths))]


def _picture(answer: str, draws: random.Random) -> Image.Image:
    picture = Image.new("RGB", (3 * _CELL, 3 * _CELL), "white")
    pen = ImageDraw.Draw(picture)
    for cell in draws.sample(range(9), draws.randint(4, 6) if answer == "yes" else draws.randint(1, 2)):
        centre = [(place + 0.5) * _CELL + draws.randint(-10, 10) for place in divmod(cell, 3)]
        pen.circle(centre, draws.randint(18, 28), draws.choice(_COLOURS))
    return picture


def _write(file: Path, source: str, answers: Sequence[str], paths: Sequence[str]) -> None:
    rows = (
        row_of(source, asking(QUESTION), answer) | {"images": [path]}
        for answer, path in zip(answers, paths, strict=True)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
