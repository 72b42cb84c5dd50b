"""Writes the arithmetic recipe's data: sums and differences of numbers from 2 to 49. No question is in both files."""

import itertools
import random
from pathlib import Path

from trainer.prepare.rows import asking, write_rows

VALIDATION_ROWS = 200


def make(folder: Path) -> None:
    problems = [
        (f"What is {a} {sign} {b}?", a + b if sign == "+" else a - b)
        for a, b, sign in itertools.product(range(2, 50), range(2, 50), "+-")
        if a >= b  # No negative answers, and no sum twice in another order.
    ]
    random.Random(0).shuffle(problems)
    for name, part in [("test", problems[:VALIDATION_ROWS]), ("train", problems[VALIDATION_ROWS:])]:
        write_rows(folder / f"{name}.jsonl", "arithmetic", [(asking(text), str(answer)) for text, answer in part])
