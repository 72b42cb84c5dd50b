"""A progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from configs.user_text import printable
from trainer.step_log import StepLog

# The few figures that matter, with their names on the bar. The rest is in metrics.jsonl.
_HEADLINES = {
    "train/loss": "loss",
    "distillation/reverse_kl": "kl",
    "critic/score/mean": "score",
    "response_length/mean": "length",
    "actor/entropy": "entropy",
    "actor/grad_norm": "grad",
    "critic/vf_explained_var": "explained",
}


class ConsoleTracker:
    def __init__(self, first_step: int, last_step: int) -> None:
        self._first_step = first_step
        self._last_step = last_step
        self._started = time.monotonic()
        self._stack = contextlib.ExitStack()
        self._bar: tqdm[Any] | None = None
        if sys.stdout.isatty() and last_step > first_step:
            bar = tqdm(initial=first_step, total=last_step, unit="step", file=sys.stdout, dynamic_ncols=True)
            self._bar = self._stack.enter_context(bar)
            self._stack.enter_context(logging_redirect_tqdm([logging.getLogger("lockstep")]))

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        metrics = log.metrics
        if log.step == self._first_step:  # Validation before training says nothing about the time per step.
            self._started = time.monotonic()
            if self._bar is not None:
                self._bar.unpause()
        elif self._bar is not None:
            shown = {label: metrics[name] for name, label in _HEADLINES.items() if name in metrics}
            self._bar.set_postfix(shown, refresh=False)
            self._bar.update()
        else:
            per_step = (time.monotonic() - self._started) / (log.step - self._first_step)
            left = tqdm.format_interval(per_step * (self._last_step - log.step))
            names = [name for name in [*_HEADLINES, "timing_s/step"] if name in metrics]
            print(f"{_line(log, names)} - {self._last_step - log.step} step(s) and {left} left", flush=True)
        validation = [name for name in metrics if name.startswith(("val-core/", "val/"))]
        if validation:
            tqdm.write(_line(log, validation), file=sys.stdout)
            sys.stdout.flush()

    def close(self, failed: bool) -> None:
        self._stack.close()


def _line(log: StepLog, names: list[str]) -> str:
    return printable(" - ".join([f"step:{log.step}", *(f"{name}:{log.metrics[name]:.4g}" for name in names)]))
