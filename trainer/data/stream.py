"""Draws the training batches."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from configs.errors import LockstepError
from configs.schema import DataConfig
from rollout.prompts import Prompt, Row
from workers.tokens.arrays import Ints

logger = logging.getLogger("lockstep")


@dataclass(frozen=True)
class DataPosition:
    """With the seed, all that a resume needs."""

    epoch: int = 0
    rows_done: int = 0
    fingerprint: str = ""  # Of the rows that those are counted in.


class PromptStream:
    """An epoch draws as many prompts as there are rows. With weights, a file may be seen more or less often."""

    def __init__(self, rows: Sequence[Row], config: DataConfig, position: DataPosition) -> None:
        self._rows, self._config, self.position = rows, config, position
        self._files = _files_with_quotas(rows, config) if config.train_weights and rows else None

    @classmethod
    def resumed(cls, rows: Sequence[Row], config: DataConfig, saved: DataPosition) -> "PromptStream":
        """A count of rows done means nothing in other rows."""
        checksum = 0
        for row in () if config.custom_cls.path else rows:  # Such a class may vary its prompts at random.
            checksum = zlib.crc32(repr(row.messages).encode(), checksum)
        position = DataPosition(saved.epoch, saved.rows_done, f"{len(rows)}:{checksum:08x}")
        if rows and saved.rows_done and saved.fingerprint != position.fingerprint:
            logger.warning("The training rows differ from the checkpoint's, so epoch %d starts again.", saved.epoch)
            position = DataPosition(saved.epoch, 0, position.fingerprint)
        return cls(rows, config, position)

    def __len__(self) -> int:
        return len(self._rows)

    def batches_left(self, total_epochs: int) -> int:
        size = self._config.train_batch_size
        epochs_after = total_epochs - self.position.epoch - 1
        this_epoch = max(len(self._rows) - self.position.rows_done, 0) // size
        return 0 if epochs_after < 0 else this_epoch + epochs_after * (len(self._rows) // size)

    def draw(self, size: int) -> list[Row]:
        epoch = self.position.epoch
        start = self.position.rows_done
        if start + size > len(self._rows):
            epoch, start = epoch + 1, 0
        self.position = DataPosition(epoch, start + size, self.position.fingerprint)
        order = self._mixed_order(epoch) if self._files else self._shuffled(np.arange(len(self._rows)), epoch)
        return [self._rows[index] for index in order[start : start + size]]

    def _shuffled(self, indices: Ints, *key: int) -> Ints:
        return (
            np.random.default_rng([self._config.seed, *key]).permutation(indices) if self._config.shuffle else indices
        )

    def _mixed_order(self, epoch: int) -> Ints:
        """Each file has its own run of shuffles. Its rows are spaced evenly, so that each batch has its share."""
        parts, times = [], []
        for number, (indices, quota) in enumerate(self._files or ()):
            first_pass, skipped = divmod(epoch * quota, len(indices))
            passes = range(first_pass, first_pass + -(-(skipped + quota) // len(indices)))
            parts.append(np.concatenate([self._shuffled(indices, each, number) for each in passes])[skipped:][:quota])
            times.append((np.arange(quota) + 0.5) / quota)
        return np.concatenate(parts)[np.argsort(np.concatenate(times), kind="stable")]


def _files_with_quotas(rows: Sequence[Row], config: DataConfig) -> list[tuple[Ints, int]]:
    """Each file's rows, and how many of an epoch's prompts it gives."""
    files = np.array([row.file for row in rows])
    shares = np.cumsum(config.train_weights) / sum(config.train_weights)
    quotas = np.diff(np.round(shares * len(rows)), prepend=0).astype(int).tolist()
    result: list[tuple[Ints, int]] = [(np.flatnonzero(files == number), quota) for number, quota in enumerate(quotas)]
    for name, (indices, quota) in zip(config.train_files, result, strict=True):
        if not len(indices):
            raise LockstepError(f"data.train_weights: {name} has no row left after the cap and the length filter.")
        if not quota:
            raise LockstepError(f"data.train_weights gives {name} less than one of an epoch's {len(rows)} prompts.")
    return result


def as_prompts(rows: Sequence[Row], label: str, first_place: int = 0) -> list[Prompt]:
    """The uids sort in the order of the rows."""
    return [Prompt(f"{label}-{place:07d}", row) for place, row in enumerate(rows, first_place)]
