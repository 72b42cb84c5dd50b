"""Reads a data set through `datasets`: from the Hugging Face Hub, a copy of its repository, or `save_to_disk`."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize_with_ending
from configs.schema.data import DataFile
from trainer.data.limits import BadRow
from trainer.data.reading.parquet import BATCH_ROWS, ParquetRow, arrow_rows
from trainer.data.reading.shards import FORMATS, expanded, format_of

logger = logging.getLogger("lockstep")

_NAME = re.compile(r"(.+?)(?::([\w.-]+))?(?:@([\w.+:%\[\]-]+))?")
_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class HubDataset:
    repository: str  # Its id, or a folder.
    configuration: str | None
    split: str | None
    revision: str | None

    @classmethod
    def of(cls, file: DataFile) -> "HubDataset | None":
        """None for plain files. What looks more like a mistyped path is not sent to the Hub."""
        repository, configuration, split = file.path, None, None
        parts = _NAME.fullmatch(file.path)
        if parts and not expanded(file.path).exists() and format_of(Path(file.path)) not in FORMATS:
            repository, configuration, split = parts.groups()
        dataset = cls(repository, file.configuration or configuration, file.split or split, file.revision)
        is_explicit = bool(dataset.configuration or dataset.split or dataset.revision)
        path = expanded(repository)
        if path.is_dir():
            return dataset if is_explicit or _is_saved(path) else None
        if path.exists() or not _ID.fullmatch(repository):
            return None
        has_suffix = format_of(path) in FORMATS
        if has_suffix and "/" not in repository:
            return None
        looks_like_a_path = has_suffix or path.parent.is_dir()
        return dataset if is_explicit or not looks_like_a_path else None

    def rows(self, key: str) -> Iterator[ParquetRow | BadRow]:
        try:
            table = self._load(key)
            yield from arrow_rows(table.features.arrow_schema, table.with_format("arrow").iter(BATCH_ROWS))
        except LockstepError:
            raise
        except Exception as error:  # The library raises its own kinds, and those of its HTTP client.
            problem = "is no file or folder here, and it cannot be loaded from the Hub"
            if expanded(self.repository).is_dir():
                problem = "cannot be loaded as a data set"
            raise LockstepError(f"{key}: {self.repository} {problem}. {summarize_with_ending(error)}") from None

    def _load(self, key: str) -> Any:
        import datasets  # It takes a second, which most runs are spared.

        path = expanded(self.repository)
        if path.is_dir() and self.revision:
            raise LockstepError(f"{key}: {path} is a folder here, and so has no revision {self.revision}.")
        if _is_saved(path):
            if self.configuration:
                raise LockstepError(f"{key}: save_to_disk made {path}, so it has no configuration to choose.")
            loaded = datasets.load_from_disk(str(path))
        else:
            is_expression = any(sign in (self.split or "") for sign in "[+")  # Such as train[:10%] or train+test.
            builder = datasets.load_dataset_builder(str(path), self.configuration, revision=self.revision)
            self._check_revision(builder, key)
            builder.download_and_prepare()
            loaded = builder.as_dataset(self.split if is_expression else None)
            if is_expression:
                return loaded
        if isinstance(loaded, dict):
            return loaded[self._split_among(list(loaded), key)]
        if self.split:
            raise LockstepError(f"{key}: {path} holds one table, and no split {self.split}.")
        return loaded

    def _check_revision(self, builder: Any, key: str) -> None:
        """Without the Hub, the library takes its latest download, whatever revision that is."""
        from datasets.packaged_modules.cache.cache import Cache

        if self.revision and isinstance(builder, Cache) and builder.hash != self.revision:
            raise LockstepError(
                f"{key}: the Hub cannot be asked for the revision {self.revision} of {self.repository}, and the "
                f"cache offers {builder.hash}. Name that one, or start again when the Hub can be reached."
            )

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


def _is_saved(folder: Path) -> bool:
    has_one_table = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_table or (folder / "dataset_dict.json").is_file()
