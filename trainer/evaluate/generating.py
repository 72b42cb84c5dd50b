"""Validates each step of a target in turn, on one start of the trainer's own parts."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from unittest import mock

from configs.errors import LockstepError, first_few
from configs.roles import roles_of
from configs.schema import Config
from configs.sections import MODEL
from configs.user_code import UserCode
from rollout.prompts import Row
from trainer.checkpoints.identity.origin import other_models
from trainer.checkpoints.manifest import Manifest
from trainer.checkpoints.resume import Identity, Start, models_of
from trainer.collection.ledger.table import TABLE, drawn_among
from trainer.collection.source import BatchSource
from trainer.evaluate.comparing import NothingInCommon
from trainer.evaluate.targets import Weights
from trainer.preflight.inputs import load_inputs
from trainer.prepare import prepare_if_missing
from trainer.run.attempt import Attempt
from trainer.run.guarding import Guarded
from trainer.run.launch import launch
from trainer.run.rollouts import start_rollouts
from trainer.run.stopping import Stop
from trainer.step_log import StepLog
from workers.cluster.lodging import Lodging
from workers.cluster.waiting import reporting
from workers.roles.roster import Roles

logger = logging.getLogger("lockstep")

_ROWS_NAMED = 5


def check_base_model(target: Weights, config: Config) -> None:
    """Step 0, an adapter's base and all that was frozen come from it."""
    for folder in target.checkpoints.values():
        different = other_models(Manifest.read(folder), models_of(roles_of(config)), ["actor"], may_download=True)
        if different:
            raise LockstepError(
                f"{folder} was trained from another model: {different[0]}. Set {MODEL}.path to the run's own base "
                "model, or name an export of that step."
            )


def check_together(configs: Mapping[str, Config]) -> None:
    """By the targets' names. A fault of a later one must not wait until the first has been evaluated."""
    prompts = {name: _prompts_of(config) for name, config in configs.items()}
    first, *others = prompts
    for other in others:
        if prompts[first].isdisjoint(prompts[other]):
            before, after = (sorted({source for source, _ in prompts[name]}) for name in (first, other))
            raise NothingInCommon(first, other, before, after)


def _prompts_of(config: Config) -> set[tuple[str, str]]:
    """Their data sources and keys. It makes no folder, and leaves the warnings to the evaluation itself."""
    prepare_if_missing(config.data, is_dry_run=False)
    dry = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, dry_run=True))
    with UserCode.given().in_use() as code, mock.patch.object(logger, "disabled", True):
        return {(row.data_source, row.key) for row in load_inputs(dry, code).val_rows}


def generate(target: Weights, config: Config, stop: Stop, lodging: Lodging, on_done: Callable[[int], None]) -> None:
    """`on_done` gets each step once its dump is written."""
    prepare_if_missing(config.data, is_dry_run=False)
    walk = _Walk(target, sorted(target.steps), on_done)
    launch(config, UserCode.given(), stop, lodging=lodging, start_source=walk.start_source, drive=walk.drive)


@dataclasses.dataclass
class _Walk:
    """After a lost worker, the parts start again with the base model, and it goes on with the steps that are left."""

    target: Weights
    steps_left: list[int]
    on_done: Callable[[int], None]

    def start_source(self, attempt: Attempt) -> tuple[BatchSource, Roles]:
        if not attempt.run.has_begun:
            _check_checkpoints(self.target, attempt.run.identity)
            warn_of_trained_rows(self.target, attempt.run.inputs.val_rows)
        return start_rollouts(attempt)

    def drive(self, trainer: Guarded) -> None:
        with trainer.stop.reacting(trainer.source.abandon):
            while self.steps_left:
                step = self.steps_left[0]
                logger.info("Evaluating step %d of %s.", step, self.target.name)
                if step:
                    _load(self.target.checkpoints[step], trainer)
                trainer.source.follow_actor(step)
                trainer.conclude(StepLog(step), validates=True)
                self.on_done(self.steps_left.pop(0))
                if self.steps_left:
                    trainer.source.free_devices()


def _check_checkpoints(target: Weights, now: Identity) -> None:
    changes: list[str] = []
    for folder in target.checkpoints.values():
        saved = Manifest.read(folder)
        if not (saved.has("actor/model") and (folder / "actor/model").is_dir()):
            raise LockstepError(f"{folder} has no weights of the actor: they were not saved, or have been removed.")
        Start(saved.progress, saved.run_id, folder, {"actor": {"model"}}, saved).check_architectures(now.architectures)
        changes += Start.code_changes(saved, dataclasses.replace(now, code={**saved.code, **now.code}))
    for change in dict.fromkeys(changes):
        logger.warning("%s since the run saved its steps. The evaluation uses it as it is now.", change)


def warn_of_trained_rows(target: Weights, rows: Sequence[Row]) -> None:
    """By the latest step's ledger, since the training files may have changed or gone. Older checkpoints have none."""
    if not target.checkpoints:
        return
    step = max(target.checkpoints)
    folder = target.checkpoints[step]
    saved = Manifest.read(folder)
    if TABLE not in saved.files or not (folder / TABLE).exists():
        return
    saved.verify(folder, [TABLE])
    drawn = drawn_among(rows, folder / TABLE)
    if drawn:
        logger.warning(
            f"{target.name} had trained on {len(drawn):,} of these {len(rows):,} rows by step {step}, so their scores "
            f"may be too high: {first_few([row.origin for row in drawn], _ROWS_NAMED)}."
        )


def _load(folder: Path, trainer: Guarded) -> None:
    with reporting(f"the reading of {folder}"):
        Manifest.read(folder).verify(folder, ["actor/model"])
        trainer.roles.actor.load(folder / "actor", ["model"])
