"""`metrics.jsonl`, and beside it `run.json` with the config and the version of both formats."""

import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from rollout.json_values import to_json_value
from trainer.durable import write_atomically
from trainer.step_log import StepLog

logger = logging.getLogger("lockstep")

FORMAT_VERSION = 1


def read_steps(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    try:
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1] if line.endswith("}}")]  # A crash can cut a line.
    except (OSError, ValueError) as error:
        raise LockstepError(f"Cannot read {path}. Mend or remove the damaged line. {summarize(error)}") from None


def read_description(folder: Path) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads((folder / "run.json").read_text())
        is_known = description["format_version"] <= FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LockstepError(
            f"{folder} has no readable run.json. Give a run's trainer.default_local_dir. {summarize(error)}"
        ) from None
    if not is_known:
        raise LockstepError(f"{folder / 'run.json'} was written by a later version of Lockstep. Upgrade it.")
    return description


def logged_metrics(folder: Path, step: int) -> dict[str, Any]:
    return next((line["data"] for line in read_steps(folder) if line["step"] == step), {})


class MetricsFile:
    """A training run's file has each step once. A validation-only run just appends to it."""

    def __init__(
        self,
        folder: Path,
        settings: dict[str, Any],
        first_step: int,
        append_only: bool,
        dumps: Mapping[str, Path] | None = None,
    ) -> None:
        self._path = folder / "metrics.jsonl"
        self._first_step = None if append_only else first_step
        if not (append_only and (folder / "run.json").exists()):
            places = {split: os.path.relpath(path.resolve(), folder.resolve()) for split, path in (dumps or {}).items()}
            description = {"format_version": FORMAT_VERSION, "dumps": places, "config": to_json_value(settings)}
            write_atomically(folder / "run.json", [json.dumps(description, indent=2), "\n"])
        if not append_only and self._path.exists():
            self._drop_steps_after(first_step or -1)

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        line = {"step": log.step, "data": to_json_value(log.metrics)}
        if log.step == self._first_step:
            lines = read_steps(self._path.parent)
            if lines and lines[-1]["step"] == log.step:  # A resumed run validates at a step that is already here.
                lines[-1]["data"] |= line["data"]
                self._rewrite(lines)
                return
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise LockstepError(f"Cannot write {self._path}: {error.strerror}.") from None

    def close(self, failed: bool) -> None:
        """Nothing stays open between steps."""

    def _drop_steps_after(self, step: int) -> None:
        lines = read_steps(self._path.parent)
        remaining = [line for line in lines if line["step"] <= step]
        if len(remaining) < len(lines):
            names = (self._path.with_name(f"metrics.{number}.jsonl") for number in itertools.count(1))
            backup = next(name for name in names if not name.exists())
            write_atomically(backup, [self._path.read_text()])
            logger.info("This run repeats steps that are in metrics.jsonl. The old file is kept as %s.", backup)
        self._rewrite(remaining)

    def _rewrite(self, lines: Sequence[dict[str, Any]]) -> None:
        write_atomically(self._path, (json.dumps(line) + "\n" for line in lines))
