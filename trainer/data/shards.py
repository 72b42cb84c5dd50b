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

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing|set|data)?(?![a-z])")


def format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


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
    # Spark, Jupyter and macOS keep their own files under names that start with `_` or a dot.
    visible = [
        Path(name)
        for name in glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207  # Path.glob skips linked folders.
        if (folder / name).is_file() and not any(part.startswith("_") for part in Path(name).parts)
    ]
    shards = sorted((path for path in visible if format_of(path) in FORMATS), key=_natural_order)
    if not shards:
        raise LockstepError(f"{key}: the folder {folder} has no file that ends in {', '.join(FORMATS)}.")
    # These would be the same rows twice, a file of metadata, or test rows in training.
    formats = {format_of(path) for path in shards}
    splits = {found[1] if (found := _SPLIT.search(str(path).lower())) else "unnamed" for path in shards}
    splits -= {"unnamed"} if "train" in splits else set()
    for what, kinds in [("formats", formats), ("splits", splits)]:
        if len(kinds) > 1:
            raise LockstepError(
                f"{key}: the folder {folder} holds several {what} ({', '.join(sorted(kinds))}). "
                f"Choose its files with a pattern, such as {folder}/train*{format_of(shards[0])}."
            )
    if others := sorted(str(path) for path in visible if format_of(path) not in FORMATS):
        logger.warning(f"{key}: left out {len(others)} file(s) of other kinds in {folder}: {', '.join(others[:3])}")
    return [folder / path for path in shards]


def _natural_order(path: Path) -> list[str | int]:
    """part-2 comes before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [*(int(piece) if index % 2 else piece for index, piece in enumerate(pieces)), -1, str(path)]
