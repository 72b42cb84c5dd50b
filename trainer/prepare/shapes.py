"""Writes the shapes recipe's data: pictures of a circle above or below a line.

Every row has the same words, so only its picture tells the answer. `shuffled.jsonl` has the test rows with one
another's pictures, and shows what a model scores when they tell nothing.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from trainer.prepare.rows import asking, row_of

QUESTION = "<image>Is the circle above or below the line?"
ROWS = {"train": 512, "test": 64}
_SIDE = 256
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def make(folder: Path) -> None:
    draws = random.Random(0)
    (folder / "images").mkdir()
    for split, count in ROWS.items():
        answers = ["above", "below"] * (count // 2)
        paths = [f"images/{split}-{index}.png" for index in range(count)]
        for answer, path in zip(answers, paths, strict=True):
            _picture(answer, draws).save(folder / path)
        _write(folder / f"{split}.jsonl", "shapes", answers, paths)
        if split == "test":
            _write(folder / "shuffled.jsonl", "shuffled", answers, draws.sample(paths, count))


def _picture(answer: str, draws: random.Random) -> Image.Image:
    line = draws.randint(112, 144)
    radius = draws.randint(18, 36)
    distance = draws.randint(radius + 12, 110 - radius)
    centre = (draws.randint(radius, _SIDE - radius), line - distance if answer == "above" else line + distance)
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(picture)
    pen.line([(0, line), (_SIDE, line)], "grey", width=4)
    pen.circle(centre, radius, draws.choice(_COLOURS))
    return picture


def _write(file: Path, source: str, answers: Sequence[str], paths: Sequence[str]) -> None:
    rows = (
        row_of(source, asking(QUESTION), answer) | {"images": [path]}
        for answer, path in zip(answers, paths, strict=True)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
