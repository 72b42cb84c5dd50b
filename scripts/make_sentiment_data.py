"""Writes the prompts of the sentiment recipe: neutral openings of reviews, in train.jsonl and test.jsonl."""

import argparse
import itertools
import json
import random
from pathlib import Path

OCCASIONS = ["Last night", "Yesterday", "On Sunday", "Last week", "This morning", "A year ago", "After work", "Today"]
VISITS = [
    *(f"watched the {thing}" for thing in ("movie", "sequel", "documentary", "remake", "play", "finale")),
    *(f"read the {thing}" for thing in ("novel", "script", "memoir")),
    *(f"tried the {thing}" for thing in ("game", "restaurant", "hotel")),
]
OPENINGS = [", and", ", and it was", ". The ending", ". I thought", ". To be honest,", ", but", ". It felt"]
TEST_ROWS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    prompts = [f"{when} I {what}{opening}" for when, what, opening in itertools.product(OCCASIONS, VISITS, OPENINGS)]
    random.Random(0).shuffle(prompts)
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in [("test", prompts[:TEST_ROWS]), ("train", prompts[TEST_ROWS:])]:
        rows = [{"prompt": prompt, "data_source": "reviews", "reward_model": {"ground_truth": None}} for prompt in own]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
