"""Which checkpoints stay: the latest within the keep limits, and the best by a validation metric."""

import contextlib
import json
import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from configs.errors import LockstepError
from configs.schema import TrainerConfig
from trainer.checkpoints.manifest import MANIFEST, MARKER, Manifest, saved_steps, step_folder
from trainer.collection.ledger.table import TABLE
from trainer.durable import write_atomically
from trainer.step_log import VALIDATION, Metrics

logger = logging.getLogger("lockstep")

RECORD = "validation.json"
BEST_MARKER = "best_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Validated:
    metrics: Metrics
    only_if_best: bool  # No other rule asked for this checkpoint.


@dataclass(frozen=True)
class _Record(Validated):
    run_id: str


class Keeper:
    """Each record is in its own checkpoint, so the best steps follow from what is on the disk."""

    def __init__(self, config: TrainerConfig, run_id: str) -> None:
        self._config = config
        self._rule = config.keep_best
        self._root = config.run_folder
        self._run_id = run_id

    def check_metric(self, metrics: Metrics) -> None:
        if self._rule.metric and self._rule.metric not in metrics:
            names = [name for name in metrics if name.startswith(("val-core/", "val/"))]
            raise LockstepError(
                f"trainer.keep_best.metric: validation gave no {self._rule.metric}. Its main metrics are "
                f"{', '.join(names)}, and metrics.jsonl has the others."
            )

    def is_among_best(self, step: int, metrics: Metrics) -> bool:
        records = {**self._records(step), step: _Record(metrics, False, self._run_id)}
        return step in self._best(records)

    def record(self, step: int, validated: Validated) -> None:
        if step not in self._own_steps(step):  # The run began at another's step, whose record stays.
            return
        self.write_record(step_folder(self._root, step), validated)
        self.mark_best(step)
        self.prune(step)

    def write_record(self, folder: Path, validated: Validated) -> None:
        own = {}
        for name, value in validated.metrics.items():
            is_of_validation = name.startswith((*VALIDATION, "eval/")) or name == self._rule.metric
            if is_of_validation and math.isfinite(value):
                own[name] = value
        stored = {"run_id": self._run_id, "metrics": own, "only_if_best": validated.only_if_best}
        write_atomically(folder / RECORD, [json.dumps(stored, indent=2), "\n"])

    def mark_best(self, step: int) -> None:
        """`step` is the latest."""
        best = self._best(self._records(step))
        if best:
            write_atomically(self._root / BEST_MARKER, [str(best[0])])
            if step in best:
                logger.info("Keeping step %d, number %d by %s.", step, best.index(step) + 1, self._rule.metric)

    def prune(self, latest: int) -> None:
        """The best steps do not count towards the limits. Another run's steps stay as they are."""
        records = self._records(latest)
        best = self._best(records)
        if self._rule.metric and not best and (self._root / BEST_MARKER).exists():
            # The metric has changed, and may be mistyped. Until a validation has given it, no step is outdone.
            best = list(records)
        steps = self._own_steps(latest)
        spare = {step for step, saved in steps.items() if saved.is_provisional and not self._is_resumed_from(step)}
        if self._rule.metric:
            spare |= {step for step, record in records.items() if record.only_if_best}
        outdone = sorted(spare - {*best, latest})
        regular = [step for step in steps if step not in outdone and (step not in best or step == latest)]
        for name, limit in [
            ("actor", self._config.max_actor_ckpt_to_keep),
            ("critic", self._config.max_critic_ckpt_to_keep),
        ]:
            having = [step for step in regular if (step_folder(self._root, step) / name).is_dir()]
            over_limit = having[:-limit] if limit else []
            for step in outdone + over_limit:
                _remove(step_folder(self._root, step), name)

    def finish(self, last_step: int) -> None:
        """The run is complete, so an earlier step that was saved only for going on has served its purpose."""
        self.prune(last_step)
        marker = self._root / MARKER
        left = self._steps_up_to(last_step)
        if not left:
            marker.unlink(missing_ok=True)
        elif marker.exists():
            write_atomically(marker, [str(left[-1])])

    def _steps_up_to(self, latest: int) -> list[int]:
        return [step for step in saved_steps(self._root) if step <= latest]

    def _own_steps(self, latest: int) -> dict[int, Manifest]:
        steps = {}
        for step in self._steps_up_to(latest):
            with contextlib.suppress(LockstepError):  # Then nothing shows that it is ours.
                saved = Manifest.read(step_folder(self._root, step))
                if saved.run_id == self._run_id:
                    steps[step] = saved
        return steps

    def _is_resumed_from(self, step: int) -> bool:
        named = self._config.resume_from_path
        return named is not None and Path(named).expanduser().resolve() == step_folder(self._root, step).resolve()

    def _records(self, latest: int) -> dict[int, _Record]:
        records = {}
        for step in self._steps_up_to(latest):
            with contextlib.suppress(OSError, ValueError, TypeError):  # It was not validated.
                record = _Record(**json.loads((step_folder(self._root, step) / RECORD).read_bytes()))
                if record.run_id == self._run_id and (step_folder(self._root, step) / "actor").is_dir():
                    records[step] = record
        return records

    def _best(self, records: dict[int, _Record]) -> list[int]:
        """The earlier step wins a tie."""
        sign = -1 if self._rule.mode == "max" else 1
        values = {step: record.metrics.get(self._rule.metric or "", math.nan) for step, record in records.items()}
        ranked = sorted((sign * value, step) for step, value in values.items() if math.isfinite(value))
        return [step for _, step in ranked[: self._rule.count]]


def _remove(folder: Path, role: str) -> None:
    if folder.is_symlink():  # The user has put the step somewhere else.
        return
    if (folder / role).is_dir():
        shutil.rmtree(folder / role)
    if folder.is_dir() and {path.name for path in folder.iterdir()} <= {MANIFEST, RECORD, TABLE}:
        shutil.rmtree(folder)
