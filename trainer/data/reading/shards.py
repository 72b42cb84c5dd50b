"""Finds the files that an entry of `data.train_files` or `data.val_files` stands for."""

import glob
import logging
import os
import re
from pathlib import Path

from configs.errors import LockstepError

logger = logging.getLogger("lockstep")

FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_NO_SPLIT = "unnamed"
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing|set|data)?(?![a-z])")


def format_of(path: Path) -> str:
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  # Path.expanduser raises for an unknown user.


def find_shards(name: str, key: str) -> list[Path]:
    """Empty if there is no such file or folder. A path that exists is never taken as a pattern."""
    if not name.strip():  # As a path it would be the working directory.
        raise LockstepError(f"{key} has an empty entry. Name a file, or remove it.")
    path = expanded(name)
    if path.is_dir():
        return _in_folder(path, key)
    if path.exists():
        return [path]
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207  # Path.glob takes no absolute pattern.
    return sorted(filter(Path.is_file, matches), key=_natural_order)


def _in_folder(folder: Path, key: str) -> list[Path]:
    visible = _visible_files(folder)
    shards = sorted((path for path in visible if format_of(path) in FORMATS), key=_natural_order)
    if not shards:
        raise LockstepError(f"{key}: the folder {folder} has no file that ends in {', '.join(FORMATS)}.")
    # These would be the same rows twice, a file of metadata, or test rows in training.
    formats = {format_of(path) for path in shards}
    splits = {_split_of(path) for path in shards}
    if "train" in splits:
        splits.discard(_NO_SPLIT)
    for what, kinds in [("formats", formats), ("splits", splits)]:
        if len(kinds) > 1:
            raise LockstepError(
                f"{key}: the folder {folder} holds several {what} ({', '.join(sorted(kinds))}). "
                f"Choose its files with a pattern, such as {folder}/train*{format_of(shards[0])}."
            )
    others = sorted(str(path) for path in visible if format_of(path) not in FORMATS)
    if others:
        logger.warning(f"{key}: left out {len(others)} file(s) of other kinds in {folder}: {', '.join(others[:3])}")
    return [folder / path for path in shards]


def _visible_files(folder: Path) -> list[Path]:
    """Spark, Jupyter and macOS keep their own files under names that start with `_` or a dot. `glob` skips the dot."""
    visible = []
    for name in glob.glob("**", root_dir=folder, recursive=True):  # noqa: PTH207  # Path.glob skips linked folders.
        path = Path(name)
        is_hidden = any(part.startswith("_") for part in path.parts)
        if (folder / path).is_file() and not is_hidden:
            visible.append(path)
    return visible


def _split_of(path: Path) -> str:
    found = _SPLIT.search(str(path).lower())
    return found[1] if found else _NO_SPLIT


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """part-2 comes before part-10. The name itself decides between part-2 and part-02."""
    pieces: list[str | int] = list(re.split(r"([0-9]+)", str(path)))
    pieces[1::2] = [int(digits) for digits in pieces[1::2]]
    return pieces, str(path)
