"""Keeps a validation-only run from writing into the folders of the run that it evaluates."""

import contextlib
import dataclasses
import json
import logging
import tempfile
import time
from pathlib import Path

from configs.schema import TrainerConfig
from trainer.checkpoints.resume import Start
from trainer.tracking.owners import DUMPS, Owner

logger = logging.getLogger("lockstep")


def apart_from_training(trainer: TrainerConfig, start: Start) -> TrainerConfig:
    root = trainer.run_folder
    trainings = [start.saved.settings["trainer"]] if start.saved else []
    holds_training = any(root.glob("global_step_*"))
    with contextlib.suppress(OSError, ValueError, KeyError):
        described = json.loads((root / "run.json").read_bytes())["config"]["trainer"]
        holds_training |= not described["val_only"]
        trainings.append(described)
    trainings = [each for each in trainings if not each["val_only"]]

    def is_taken(folder: str | None, key: str) -> bool:
        if not folder:
            return False
        return any(each[key] and _same(each[key], folder) for each in trainings)

    folder = root
    if holds_training or is_taken(trainer.default_local_dir, "default_local_dir"):
        folder = _new_folder(root, start.progress.step)
        logger.info("%s belongs to a training run, so this evaluation writes to %s.", root, folder)
    dumps = trainer.validation_data_dir
    is_marked = dumps and Owner.read(DUMPS, Path(dumps).expanduser())
    if is_marked or is_taken(dumps, "validation_data_dir") or is_taken(dumps, "rollout_data_dir"):
        dumps = str(folder / "validation")
        logger.info("trainer.validation_data_dir holds a training run's dumps, so this one goes to %s.", dumps)
    return dataclasses.replace(trainer, default_local_dir=str(folder), validation_data_dir=dumps, rollout_data_dir=None)


def _same(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _new_folder(root: Path, step: int) -> Path:
    prefix = f"step_{step}-{time.strftime('%Y%m%d-%H%M%S')}-"
    parent = root.with_name(f"{root.name}-eval")
    try:
        parent.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError:  # The run is on a read-only disk.
        return Path(tempfile.mkdtemp(prefix=f"lockstep-{prefix}"))
