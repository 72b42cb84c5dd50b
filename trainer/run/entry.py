"""One call of `train`: from its arguments to a run, and back to the caller's process as it was."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configs.checks import check_config
from configs.errors import Findings, LockstepError
from configs.schema import Config
from configs.secrets import forget_watched, secret_values, watch
from configs.settings import Base, Settings, composition_from, config_from
from configs.user_code import UserCode
from configs.user_text import printable
from trainer.prepare import prepare_if_missing
from trainer.run.result import Result
from trainer.run.stopping import Stop, stop_for_one_call
from trainer.run.terminal import masking_output, safe_logging
from workers.cluster.processes.environment import environment_with

if TYPE_CHECKING:
    from workers.cluster.lodging import Lodging

logger = logging.getLogger("lockstep")

_running = threading.Lock()
_warm: list["Lodging"] = []  # Of the open `warm_workers` block, if there is one.


def train(settings: Settings, base: Base | None, objects: Mapping[str, Any]) -> Result:
    with _alone(), stop_for_one_call() as stop, borrowing_the_process():
        forget_watched()
        try:
            code = UserCode.given(**objects)
            composition = composition_from(settings, base, code.settings())
            config = composition.config()
            watch(secret_values(config))
            with code.in_use():
                return _check_and_run(config, composition.spellings, code, stop)
        except LockstepError as error:
            message = printable(str(error))
        raise LockstepError(message)  # Out here it has no context, which would hold the message unmasked.


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Ray's connection, the user's modules and the known credentials all belong to the process."""
    if not _running.acquire(blocking=False):
        raise LockstepError("Another call of train is running in this process. Wait for it, or use another process.")
    try:
        yield
    finally:
        _running.release()


@contextlib.contextmanager
def warm_workers() -> Iterator[None]:
    with warm_lodging():
        yield


@contextlib.contextmanager
def warm_lodging() -> Iterator["Lodging"]:
    with environment_with({}):  # Ray's import sets variables.
        from workers.cluster.lodging import Lodging

    if _warm:
        yield _warm[0]
        return
    _warm.append(Lodging(keeps_warm=True))
    try:
        yield _warm[0]
    finally:
        _warm.pop().close()


def _check_and_run(config: Config, spellings: Mapping[str, str], code: UserCode, stop: Stop) -> Result:
    """Importing torch and Ray takes seconds. A bad key does not wait for that, but a signal does.

    A process whose import of torch was interrupted can never import it again.
    """
    if config.algorithm.is_users or config.actor_rollout_ref.actor.users_losses:
        with stop.held_back():
            from trainer.preflight.algorithm import with_roles_asked_for

        config = with_roles_asked_for(config)  # The checks ask whether there is a reference.
    findings = Findings()
    findings.attempt(check_config, config)
    if config.trainer.dry_run:
        prepare_if_missing(config.data, is_dry_run=True)
        with stop.held_back():
            from trainer.preflight.dry_run import dry_run

        config = findings.attempt(_with_models_at_hand, config, stop) or config
        dry_run(config, spellings, code, findings)
        return Result(config.trainer.run_folder, [])
    findings.raise_any()
    prepare_if_missing(config.data, is_dry_run=False)
    with stop.held_back():
        from trainer.run.ray_start import head_start

    with contextlib.nullcontext(_warm[0]) if _warm else head_start(config, stop) as lodging:
        with stop.held_back():
            from trainer.run.launch import launch
            from trainer.tracking.metrics_file import read_steps

        folder = launch(_with_models_at_hand(config, stop), code, stop, lodging=lodging)
    logger.info("Done. The results are in %s. Open its report.html.", folder)
    return Result(folder, [{"step": line["step"], **line["data"]} for line in read_steps(folder)])


def _with_models_at_hand(config: Config, stop: Stop) -> Config:
    from trainer.checkpoints.exports.locating import export_in, with_exports_for_runs

    model = config.actor_rollout_ref.model
    recipe = config_from([], model.prepare) if model.prepare else None
    folder = Path(model.path).expanduser().absolute()
    if recipe and recipe.trainer.run_folder == folder and not export_in(folder):
        command = f"python -m trainer.main_sft --config-name {model.prepare}"
        if config.trainer.dry_run:
            raise LockstepError(f"A real run would train {model.path} first, but a dry run does not. Run: {command}")
        logger.info("Training %s first, as this would: %s", model.path, command)
        _check_and_run(recipe, {}, UserCode.given(), stop)
    return with_exports_for_runs(config)


@contextlib.contextmanager
def borrowing_the_process() -> Iterator[None]:
    """Libraries and the user's own files may change the environment and the working folder too."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": os.environ.get("HF_HUB_DISABLE_TELEMETRY", "1")}
    with contextlib.chdir(Path.cwd()), environment_with(quiet), masking_output(), safe_logging():
        yield
