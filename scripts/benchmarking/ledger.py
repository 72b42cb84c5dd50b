"""What the ledger costs in memory, on the disk and in time, once every one of a million prompts has been drawn."""

import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from configs.schema import CurriculumConfig, DataConfig
from rollout.prompts import Row
from trainer.collection.curriculum import Curriculum
from trainer.collection.ledger.entries import SCORE_FIELDS, Draw, Ledger
from trainer.collection.ledger.solved import ledger_metrics
from trainer.collection.ledger.table import TABLE, write_table
from trainer.collection.policies import Filled, Launcher
from trainer.data.stream import DataPosition, PromptStream
from trainer.tracking.ledger_files import summary_of

PROMPTS = 1_000_000
_BATCH = 1024


class _Drawing:
    """Both a launcher and a policy, with nothing between the draw of a row and its scores."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.step = ledger.step + 1
        self.epoch_size = len(ledger.rows)
        self.draw = PromptStream(ledger.rows, DataConfig(), DataPosition()).draw
        self.draw(1)  # An epoch's order is the stream's, with or without a ledger.

    def fill(self, launcher: Launcher, state: Any) -> Filled:
        scores = np.arange(8.0)
        draws = [Draw(row, scores, scores, np.arange(8), has_varied=True) for row in launcher.draw(_BATCH)]
        self.ledger.record(self.step, draws)
        return Filled([], ledger_metrics(self.ledger, None))


def measure(folder: Path) -> None:
    rows = [Row(f"data/train.parquet, row {n}", [], f"source {n % 4}", None, {}) for n in range(PROMPTS)]
    tracemalloc.start()
    ledger = Ledger(rows, step=10_000)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    _fill(ledger)
    drawing: Any = _Drawing(ledger)
    curriculum = Curriculum(drawing, CurriculumConfig(), DataConfig())
    print(f"\n| The ledger of {PROMPTS:,} prompts | CPU seconds | Memory at the peak, MB |\n|---|---|---|")
    print(f"| At rest | | {held / 1e6:.0f} |")
    work: dict[str, Callable[[], object]] = {
        f"A step of {_BATCH:,} prompts": lambda: drawing.fill(drawing, {}),
        "The same with the curriculum": lambda: curriculum.fill(drawing, {}),
        "Writing the table and the summary": lambda: _write(ledger, folder),
    }
    for name, run in work.items():
        drawing.step += 2
        started = time.process_time()
        run()
        seconds = time.process_time() - started
        drawing.step += 2
        print(f"| {name} | {seconds:.2f} | {(held + _added_bytes(run)) / 1e6:.0f} |", flush=True)
    print(f"\nThe table takes {(folder / TABLE).stat().st_size / 1e6:.0f} MB on the disk.")


def _fill(ledger: Ledger) -> None:
    """With random numbers, which compress worse than any run's."""
    random = np.random.default_rng(0)
    entries = ledger.entries
    entries["key"] = random.integers(2**63, size=len(entries))
    for name in ("draws", "scored_draws", "varied_draws", "last_step", "last_max_length"):
        entries[name] = random.integers(1, ledger.step, len(entries))
    for name in (*SCORE_FIELDS, "mean_length"):
        entries[name] = random.random(len(entries))


def _write(ledger: Ledger, folder: Path) -> None:
    write_table(ledger, folder / TABLE, None)
    summary_of(ledger, None)


def _added_bytes(run: Callable[[], object]) -> int:
    """At the peaks of Python's and numpy's allocations, and of Arrow's."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + int(pa.default_memory_pool().max_memory() or 0)
