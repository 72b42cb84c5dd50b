"""Draws the training batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from configs.schema import DataConfig
from rollout.prompts import Prompt, Row


@dataclass(frozen=True)
class DataPosition:
    """With the seed, all that a resume needs."""

    epoch: int = 0
    rows_done: int = 0


class PromptStream:
    def __init__(self, rows: Sequence[Row], config: DataConfig, position: DataPosition) -> None:
        self._rows, self._config, self.position = rows, config, position

    def batches_left(self, total_epochs: int) -> int:
        size, epochs_after = self._config.train_batch_size, total_epochs - self.position.epoch - 1
        this_epoch = max(len(self._rows) - self.position.rows_done, 0) // size
        return 0 if epochs_after < 0 else this_epoch + epochs_after * (len(self._rows) // size)

    def draw(self, step: int) -> list[Prompt]:
        size, epoch, start = self._config.train_batch_size, self.position.epoch, self.position.rows_done
        if start + size > len(self._rows):
            epoch, start = epoch + 1, 0
        order = np.arange(len(self._rows))
        if self._config.shuffle:
            np.random.default_rng([self._config.seed, epoch]).shuffle(order)
        self.position = DataPosition(epoch, start + size)
        return as_prompts([self._rows[index] for index in order[start : start + size]], label=str(step))


def as_prompts(rows: Sequence[Row], label: str) -> list[Prompt]:
    """The uids sort in the order of the rows."""
    return [Prompt(f"{label}-{place:07d}", row) for place, row in enumerate(rows)]
