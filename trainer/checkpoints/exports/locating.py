"""Finds the step that a folder stands for, so that a run can be named wherever a model is."""

import contextlib
import logging
import shlex
from pathlib import Path

from configs.errors import LockstepError
from configs.roles import roles_of
from configs.schema import Config
from configs.schema.setting import setting_at, with_setting
from configs.sections import CRITIC, MODEL
from trainer.checkpoints.folders.foreign import refuse_if_verls
from trainer.checkpoints.manifest import MANIFEST, MARKER, saved_steps, step_folder

logger = logging.getLogger("lockstep")


def step_in(path: Path) -> Path:
    """A step's own folder, or a run's latest."""
    for folder in (path, path.parent, *sorted(path.glob("global_step_*"), reverse=True)):
        refuse_if_verls(folder, "start a new run")
    if (path / MANIFEST).exists():
        return path
    if steps := saved_steps(path):
        with contextlib.suppress(OSError, ValueError):
            return step_folder(path, int((path / MARKER).read_text()))
        return step_folder(path, steps[-1])
    raise LockstepError(f"{path} is not a checkpoint. Give a global_step_N folder, or the folder that holds them.")


def export_in(path: Path) -> Path | None:
    """Of the actor, in the step that a folder stands for."""
    if not (path / MANIFEST).exists() and not saved_steps(path):
        return None
    export = step_in(path) / "actor" / "huggingface"
    return export if any(export.glob("*.safetensors")) else None


def with_exports_for_runs(config: Config) -> Config:
    """Each model that is named by a run's folder, or a step's, becomes that one's export."""
    keys = [f"{MODEL}.path", f"{MODEL}.tokenizer_path", f"{CRITIC}.model.path"]
    keys += [role.path_key for role in roles_of(config) if role.name in config.distillation.teachers]
    exports: dict[Path, Path] = {}
    for key in keys:
        folder = Path(setting_at(config, key) or "").expanduser().absolute()
        if setting_at(config, key) and _is_of_a_run(folder):
            if folder not in exports:
                exports[folder] = _export_for(key, folder, config.trainer.run_folder)
            config = with_setting(config, key, str(exports[folder]))
    return config


def _is_of_a_run(folder: Path) -> bool:
    with contextlib.suppress(OSError):  # Loading it will say what is wrong.
        return not (folder / "config.json").exists() and any(
            (folder / name).exists() for name in ("run.json", MANIFEST)
        )
    return False


def _export_for(key: str, folder: Path, own_folder: Path) -> Path:
    if folder.resolve() == own_folder.resolve():
        raise LockstepError(f"{key} is this run's own folder. Give the new run another trainer.experiment_name.")
    export = export_in(folder)
    if export:
        logger.info("%s is a run, so the model is its export %s.", key, export)
        return export
    if not (folder / MANIFEST).exists() and not saved_steps(folder):
        raise LockstepError(f"{key}: the run in {folder} has saved no step. Let it finish first.")
    step = step_in(folder)
    raise LockstepError(
        f"{key}: {step} has no export, which a run writes at its last step. Let it finish, or write one and name "
        f"that: python -m trainer.export {shlex.quote(str(step))} my_model"
    )
