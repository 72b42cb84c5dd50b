"""What can be seen of the GitHub workflows without GitHub."""

from collections import Counter
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def files_in(name):
    path = ROOT / name
    assert path.exists(), name
    return {path} if path.is_file() else set(path.rglob("test_*.py"))


def test_each_test_file_is_in_exactly_one_part_of_the_slow_tier():
    workflow = yaml.safe_load((ROOT / ".github/workflows/slow.yml").read_text())
    counts = Counter()
    for part in workflow["jobs"]["without-servers"]["strategy"]["matrix"]["include"]:
        files = set()
        for word in part["paths"].split():
            if word.startswith("--ignore="):
                files -= files_in(word.removeprefix("--ignore="))
            else:
                files |= files_in(word)
        counts.update(files)
    assert counts == dict.fromkeys(files_in("tests"), 1)
