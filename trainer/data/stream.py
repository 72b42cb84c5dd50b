"""Draws the training batches."""

import dataclasses
import logging
import math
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
    deferred: Sequence[int] = ()  # The places of rows that were drawn, and wait for a later batch.
    unfinished: int = 0  # Those that were drawn, and whose groups go on.


@dataclass(frozen=True)
class _WeightedFile:
    number: int  # Its place in `data.train_files`.
    indices: Ints  # Of its rows.
    quota: int  # How many of an epoch's prompts it gives.


class PromptStream:
    """An epoch draws as many prompts as there are rows. With weights, a file may be seen more or less often."""

    def __init__(self, rows: Sequence[Row], config: DataConfig, position: DataPosition) -> None:
        self._rows = rows
        self._config = config
        self.position = position
        self._files = _files_with_quotas(rows, config) if config.train_weights and rows else []
        self._ordered_epoch: int | None = None
        self._ordered: Ints = np.empty(0, np.int64)

    @classmethod
    def resumed(cls, rows: Sequence[Row], config: DataConfig, saved: DataPosition) -> "PromptStream":
        """A count of rows done means nothing in other rows."""
        checksum = 0
        if not config.custom_cls.path:  # Such a class may vary its prompts at random.
            for row in rows:
                checksum = zlib.crc32(repr(row.messages).encode(), checksum)
        position = dataclasses.replace(saved, fingerprint=f"{len(rows)}:{checksum:08x}")
        if (
            rows
            and (saved.rows_done or saved.deferred or saved.unfinished)
            and saved.fingerprint != position.fingerprint
        ):
            logger.warning("The training rows differ from the checkpoint's, so epoch %d starts again.", saved.epoch)
            position = DataPosition(saved.epoch, 0, position.fingerprint)
        return cls(rows, config, position)

    def __len__(self) -> int:
        return len(self._rows)

    def batches_left(self, total_epochs: int) -> int:
        size = self._config.train_batch_size
        epochs_after = total_epochs - self.position.epoch - 1
        if epochs_after < 0:
            return 0
        held = len(self.position.deferred) + self.position.unfinished
        in_this_epoch = (max(len(self._rows) - self.position.rows_done, 0) + held) // size
        per_epoch = len(self._rows) // size
        return in_this_epoch + epochs_after * per_epoch

    def left_in_epoch(self, size: int, unfinished: int) -> int:
        """The rows to draw so that, with those that are held, the epoch ends in whole batches."""
        held = len(self.position.deferred) + unfinished
        return max((len(self._rows) - self.position.rows_done + held) // size * size - held, 0)

    def begin_epoch(self) -> None:
        self.position = dataclasses.replace(self.position, epoch=self.position.epoch + 1, rows_done=0)

    def defer(self, places: Sequence[int]) -> None:
        self.position = dataclasses.replace(self.position, deferred=(*self.position.deferred, *places))

    def recall(self, count: int) -> list[Row]:
        deferred = self.position.deferred
        self.position = dataclasses.replace(self.position, deferred=tuple(deferred[count:]))
        return [self._rows[place] for place in deferred[:count]]

    def draw(self, size: int) -> list[Row]:
        if self.position.rows_done + size > len(self._rows):
            self.begin_epoch()
        epoch = self.position.epoch
        start = self.position.rows_done
        self.position = dataclasses.replace(self.position, rows_done=start + size)
        if epoch != self._ordered_epoch:
            self._ordered = self._order(epoch)
            self._ordered_epoch = epoch
        return [self._rows[index] for index in self._ordered[start : start + size]]

    def places_in(self, file: int) -> Ints:
        if self._files:
            return self._files[file].indices
        return np.flatnonzero([row.file == file for row in self._rows])

    def _order(self, epoch: int) -> Ints:
        if self._files:
            return self._mixed_order(epoch)
        return self._shuffled(np.arange(len(self._rows)), epoch)

    def _shuffled(self, indices: Ints, *key: int) -> Ints:
        if not self._config.shuffle:
            return indices
        return np.random.default_rng([self._config.seed, *key]).permutation(indices)

    def _mixed_order(self, epoch: int) -> Ints:
        """Each file's rows are spaced evenly over the epoch, so that each batch has its share."""
        drawn = [self._drawn_from(file, epoch) for file in self._files]
        times = [(np.arange(file.quota) + 0.5) / file.quota for file in self._files]
        by_time = np.argsort(np.concatenate(times), kind="stable")
        return np.concatenate(drawn)[by_time]

    def _drawn_from(self, file: _WeightedFile, epoch: int) -> Ints:
        """A file has its own run of shuffles, and an epoch goes on where the one before it stopped."""
        first_pass, skipped = divmod(epoch * file.quota, len(file.indices))
        passes = math.ceil((skipped + file.quota) / len(file.indices))
        shuffles = [self._shuffled(file.indices, first_pass + offset, file.number) for offset in range(passes)]
        return np.concatenate(shuffles)[skipped : skipped + file.quota]


def _files_with_quotas(rows: Sequence[Row], config: DataConfig) -> list[_WeightedFile]:
    file_of_row = np.array([row.file for row in rows])
    # Rounding the running total makes the quotas add up to the number of rows.
    shares = np.cumsum(config.train_weights) / sum(config.train_weights)
    quotas = np.diff(np.round(shares * len(rows)), prepend=0).astype(int).tolist()
    files = []
    for number, (name, quota) in enumerate(zip(config.train_files, quotas, strict=True)):
        indices = np.flatnonzero(file_of_row == number)
        if len(indices) == 0:
            raise LockstepError(f"data.train_weights: {name} has no row left after holdout, cap and length filter.")
        if quota == 0:
            raise LockstepError(f"data.train_weights gives {name} less than one of an epoch's {len(rows)} prompts.")
        files.append(_WeightedFile(number, indices, quota))
    return files


def as_prompts(rows: Sequence[Row], label: str, first_place: int = 0) -> list[Prompt]:
    """The uids sort in the order of the rows."""
    return [Prompt(f"{label}-{place:07d}", row) for place, row in enumerate(rows, first_place)]
