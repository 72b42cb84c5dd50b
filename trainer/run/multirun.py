"""`--multirun`: one run for each combination of values, and then a report that compares them."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from configs.checks import check_config
from configs.errors import LockstepError
from configs.schema import TrainerConfig
from configs.settings import Base, config_from
from configs.sweep import SweptRun, runs_of
from trainer.run.entry import warm_workers
from trainer.run.result import Result
from trainer.run.stopping import Stop

logger = logging.getLogger("lockstep")

_COMPARISON = "comparison.html"


def multirun(overrides: Sequence[str], base: Base, train: Callable[[list[str]], Result], stop: Stop) -> None:
    """Every run's settings are checked before the first starts. One that fails does not keep the others back."""
    runs = [_in_its_own_folders(run, base) for run in runs_of(overrides)]
    folders = []
    failed = []
    with warm_workers():
        for number, run in enumerate(runs, 1):
            stop.check()
            logger.info("Run %d of %d: %s", number, len(runs), run.name)
            try:
                result = train(run.overrides)
            except LockstepError as error:
                logger.error("%s: %s", run.name, error)
                failed.append(run.name)
                continue
            if result.metrics:
                folders.append(result.folder)
    if folders:
        logger.info("The report that compares the runs is %s.", _write_comparison(folders))
    if failed:
        raise LockstepError(f"{len(failed)} of the {len(runs)} runs failed: {'; '.join(failed)}.")


def _in_its_own_folders(run: SweptRun, base: Base) -> SweptRun:
    try:
        config = config_from(run.overrides, base)
        check_config(config)
    except LockstepError as error:
        raise LockstepError(f"{run.name}: {error}") from None
    own = [f"{key}={_quoted(value)}" for key, value in _own_places(config.trainer, run.name).items()]
    return SweptRun(run.name, [*run.overrides, *own])


def _own_places(config: TrainerConfig, name: str) -> dict[str, str]:
    """The experiment's name tells the runs apart in wandb and TensorBoard."""
    shared = Path(config.default_local_dir)
    places = {
        "trainer.default_local_dir": str(shared / name),
        "trainer.experiment_name": f"{config.experiment_name}-{name}",
    }
    dumps = {
        "trainer.rollout_data_dir": config.rollout_data_dir,
        "trainer.validation_data_dir": config.validation_data_dir,
    }
    for key, folder in dumps.items():
        if not folder:
            continue
        if Path(folder).is_relative_to(shared):  # What was inside the run's folder stays inside it.
            places[key] = str(shared / name / Path(folder).relative_to(shared))
        else:
            places[key] = str(Path(folder, name))
    return places


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _write_comparison(folders: Sequence[Path]) -> Path:
    from trainer.report.build import write_report
    from trainer.report.samples import SampleReader

    path = Path(os.path.commonpath([folder.parent for folder in folders]), _COMPARISON)
    write_report(folders, path, SampleReader())
    return path
