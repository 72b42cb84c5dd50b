"""Reads a data set of the Hugging Face Hub through `datasets`, which is optional."""

import importlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from trainer.data.shards import FORMATS, format_of

logger = logging.getLogger("lockstep")

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class HubDataset:
    repository: str
    subset: str | None
    split: str | None

    @classmethod
    def named(cls, name: str) -> "HubDataset | None":
        """From `owner/name[:subset][@split]`. What looks more like a mistyped path is not sent to the Hub."""
        parts = _ID.fullmatch(name)
        if not parts:
            return None
        repository, subset, split = parts.groups()
        looks_like_a_path = format_of(Path(name)) in FORMATS or Path(name).parent.is_dir()
        if name == repository and looks_like_a_path:
            return None
        return cls(repository, subset, split)

    def rows(self, key: str) -> Iterator[dict[str, Any]]:
        problem = f"{key}: {self.repository} is no file or folder here, and"
        try:
            datasets = importlib.import_module("datasets")
        except ImportError:
            raise LockstepError(f"{problem} a Hub data set needs `pip install datasets`.") from None
        try:
            splits = datasets.load_dataset(self.repository, self.subset)
            yield from splits[self._split_among(list(splits), key)]
        except LockstepError:
            raise
        except Exception as error:  # The library raises its own kinds, and those of its HTTP client.
            raise LockstepError(
                f"{problem} it cannot be loaded from the Hub as owner/name[:subset][@split]. {summarize(error)}"
            ) from None

    def _split_among(self, splits: list[str], key: str) -> str:
        if self.split:
            wanted = [self.split]
        elif key == "data.val_files":
            wanted = ["validation", "test"]
        else:
            wanted = ["train"]
        for split in wanted:
            if split in splits:
                logger.info(f"{key}: reading the split {split} of {self.repository}.")
                return split
        endings = ", ".join(f"@{split}" for split in splits)
        raise LockstepError(
            f"{key}: {self.repository} has no split {' or '.join(wanted)}. End its name in one of {endings}."
        )
