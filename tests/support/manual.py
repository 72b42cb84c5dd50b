"""The code blocks and commands of the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BLOCKS = [
    (page.relative_to(ROOT).as_posix().removeprefix("docs/"), language, text)
    for page in PAGES
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
]
COMMANDS = [
    (page, shlex.split(line, comments=True))
    for page, language, text in BLOCKS
    if language in ("sh", "bash")
    for line in text.replace("\\\n", " ").splitlines()
]


def block(start):
    return next(text for _, _, text in BLOCKS if text.startswith(start))


def after(word, words):
    return [each for each in words[words.index(word) + 1 :] if each != "..."]
