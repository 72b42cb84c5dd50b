"""`metrics.jsonl`, and beside it `run.json` with the config and the version of both formats."""

import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from rollout.json_values import to_json_value
from trainer.durable import write_atomically
from trainer.tracking.step_log import StepLog

logger = logging.getLogger("lockstep")

FORMAT_VERSION = 1


def _read(path: Path) -> list[dict[str, Any]]:
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.endswith("}}")]  # A crash can cut a line.


def logged_metrics(folder: Path, step: int) -> dict[str, Any]:
    return next((line["data"] for line in _read(folder / "metrics.jsonl") if line["step"] == step), {})


class MetricsFile:
    """A training run's file has each step once. A validation-only run just appends to it."""

    def __init__(self, folder: Path, settings: dict[str, Any], first_step: int, append_only: bool) -> None:
        self._path, self._first_step = folder / "metrics.jsonl", None if append_only else first_step
        if not (append_only and (folder / "run.json").exists()):
            description = {"format_version": FORMAT_VERSION, "config": to_json_value(settings)}
            write_atomically(folder / "run.json", [json.dumps(description, indent=2), "\n"])
        if not append_only and self._path.exists():
            self._drop_steps_after(first_step or -1)

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        line = {"step": log.step, "data": to_json_value(log.metrics)}
        if log.step == self._first_step and (lines := _read(self._path)) and lines[-1]["step"] == log.step:
            lines[-1]["data"] |= line["data"]  # A resumed run validates at a step that is already here.
            write_atomically(self._path, (json.dumps(line) + "\n" for line in lines))
            return
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise LockstepError(f"Cannot write {self._path}: {error.strerror}.") from None

    def close(self, failed: bool) -> None:
        """Nothing stays open between steps."""

    def _drop_steps_after(self, step: int) -> None:
        lines = _read(self._path)
        kept = [line for line in lines if line["step"] <= step]
        if len(kept) < len(lines):
            names = (self._path.with_name(f"metrics.{number}.jsonl") for number in itertools.count(1))
            backup = next(name for name in names if not name.exists())
            write_atomically(backup, [self._path.read_text()])
            logger.info("This run repeats steps that are in metrics.jsonl. The old file is kept as %s.", backup)
        write_atomically(self._path, (json.dumps(line) + "\n" for line in kept))
