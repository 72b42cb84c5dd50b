"""Writes the arithmetic recipe's data: sums and differences of numbers from 2 to 49. No question is in both files."""

import argparse
import itertools
import json
import random
from pathlib import Path

VALIDATION_ROWS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    problems = [
        (f"What is {a} {sign} {b}?", a + b if sign == "+" else a - b)
        for a, b, sign in itertools.product(range(2, 50), range(2, 50), "+-")
        if a >= b  # No negative answers, and no sum twice in another order.
    ]
    random.Random(0).shuffle(problems)
    for name, part in [("test", problems[:VALIDATION_ROWS]), ("train", problems[VALIDATION_ROWS:])]:
        with (folder / f"{name}.jsonl").open("w") as file:
            for question, answer in part:
                row = {
                    "prompt": [{"role": "user", "content": question}],
                    "data_source": "arithmetic",
                    "reward_model": {"ground_truth": str(answer)},
                }
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
