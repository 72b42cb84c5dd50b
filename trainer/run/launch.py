"""A run from its checks to its end. After a fault of the machinery it is built again from its last checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from configs.schema import Config
from configs.secrets import secret_values, watch
from configs.user_code import UserCode
from configs.user_text import printable
from trainer.checkpoints.exports.companions import Companions
from trainer.checkpoints.folders.aside import Clearing
from trainer.checkpoints.folders.evaluation import apart_from_training
from trainer.checkpoints.folders.foreign import refuse_verls_run_folder
from trainer.checkpoints.folders.lock import folders_locked
from trainer.checkpoints.resume import Start
from trainer.checkpoints.saving import Saver
from trainer.data.stream import PromptStream
from trainer.preflight.inputs import load_inputs
from trainer.preflight.start import check_start, identity_of, schedule_of, start_of
from trainer.run.assembly import StartSource, assembled
from trainer.run.attempt import Run
from trainer.run.dialogues import start_dialogues
from trainer.run.guarding import Guarded
from trainer.run.restarts import Restarts
from trainer.run.rollouts import start_rollouts
from trainer.run.skipped_updates import SkipWatch
from trainer.run.stopping import Stop
from workers.cluster.faults import NodeLost, WorkerLost
from workers.cluster.lodging import Lodging
from workers.cluster.runtime import editing_worker_output
from workers.cluster.waiting import patience, reporting


def launch(
    config: Config,
    code: UserCode,
    stop: Stop,
    *,
    lodging: Lodging | None = None,
    start_source: StartSource | None = None,
    drive: Callable[[Guarded], None] = Guarded.fit,
) -> Path:
    """Returns the folder that it wrote to. `drive` gets the trainer once all its parts are up."""
    start_source = start_source or (start_dialogues if config.trainer.supervised else start_rollouts)
    with in_a_run(config, code), contextlib.ExitStack() as stack:
        with reporting("the search for a checkpoint"):
            config, start = _claim_folders(config, stack)
        run, start = _prepare(config, code, start, stop, lodging or Lodging())
        _train_with_restarts(run, start, start_source, drive)
    return config.trainer.run_folder


@contextlib.contextmanager
def in_a_run(config: Config, code: UserCode) -> Iterator[None]:
    """What a run sets for the whole process: its credentials, its code, its patience and its workers' output."""
    watch(secret_values(config))
    stall_seconds = config.trainer.stall_seconds
    with code.in_use(), mock.patch.object(patience, "seconds", stall_seconds), editing_worker_output(printable):
        yield


def _claim_folders(config: Config, stack: contextlib.ExitStack) -> tuple[Config, Start]:
    if config.trainer.val_only:
        start = start_of(config)
        return dataclasses.replace(config, trainer=apart_from_training(config.trainer, start)), start
    refuse_verls_run_folder(config.trainer.run_folder)
    stack.enter_context(folders_locked(config.trainer))
    return config, start_of(config)


def _prepare(config: Config, code: UserCode, start: Start, stop: Stop, lodging: Lodging) -> tuple[Run, Start]:
    """Every check that needs no worker."""
    with reporting("the reading of the inputs"):
        inputs = load_inputs(config, code)
    config = inputs.config
    with reporting("the fingerprinting of the models and the rows"):
        identity = identity_of(config, inputs)
        start = check_start(config, start, identity, inputs)
    start.report_changes(identity, config.trainer.val_only)
    clearing = Clearing(config.trainer, start)
    clearing.refuse_moving_inputs(identity.settings)
    return Run(config, inputs, identity, stop, lodging, Restarts(config.trainer.max_restarts), clearing), start


def _train_with_restarts(run: Run, start: Start, start_source: StartSource, drive: Callable[[Guarded], None]) -> None:
    config = run.config
    policy = config.actor_rollout_ref
    template_kwargs = config.data.apply_chat_template_kwargs
    renderer = run.inputs.renderer
    companions = Companions(policy.model, policy.rollout, template_kwargs, renderer.tokenizer, renderer.format.pictures)
    is_new_start = bool(start.changes(run.identity))
    while True:
        prompts = PromptStream.resumed(run.inputs.train_rows, config.data, start.progress.data)
        schedule = schedule_of(config, start, prompts, is_new_start)
        if not (schedule.steps or config.trainer.val_only):  # A run that failed at its last step has still failed.
            skipped = start.progress.learner.skipped_steps
            SkipWatch(config.trainer.max_skipped_steps, schedule.last_step, skipped).check(schedule.last_step)
        if not schedule.has_work:
            return
        saver = Saver(config.trainer, start, run.identity, companions)
        try:
            with assembled(run, start, prompts, schedule, saver, start_source) as trainer:
                drive(trainer)
        except WorkerLost as fault:
            run.stop.check()
            if isinstance(fault, NodeLost):  # Pools that an earlier run left warm may have been on it.
                run.lodging.close()
            run.restarts.allow(fault)
        else:
            if schedule.steps and saver.latest != schedule.last_step:
                saver.keeper.finish(schedule.last_step)
            return
        if saver.has_saved:
            start = start_of(config, is_restart=True)
            is_new_start = False
