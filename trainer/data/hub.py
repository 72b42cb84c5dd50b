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
        if not (parts := _ID.fullmatch(name)):
            return None
        is_path = name == parts[1] and (format_of(Path(name)) in FORMATS or Path(name).parent.is_dir())
        return None if is_path else cls(parts[1], parts[2], parts[3])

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
        wanted = [self.split] if self.split else ["validation", "test"] if key == "data.val_files" else ["train"]
        if (split := next((each for each in wanted if each in splits), None)) is None:
            raise LockstepError(
                f"{key}: {self.repository} has no split {' or '.join(wanted)}. "
                f"End its name in one of {', '.join(f'@{each}' for each in splits)}."
            )
        logger.info(f"{key}: reading the split {split} of {self.repository}.")
        return split
