"""A run's `global_step_N` folders: which one to resume, writing one atomically, and pruning."""

import dataclasses
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from configs.schema import Config
from configs.schema.models import CheckpointContent
from trainer.data.stream import DataPosition
from trainer.durable import flush_to_disk, write_atomically
from trainer.learning.learner import LearnerState
from workers.training.roles import Roles

logger = logging.getLogger("lockstep")

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
MARKER = "latest_checkpointed_iteration.txt"

_FRESH_START = "To start afresh, change trainer.experiment_name or set trainer.resume_mode=disable."


@dataclass(frozen=True)
class Progress:
    """The driver's state after a step. There is no random state: every draw follows from the seeds and the step."""

    step: int
    data: DataPosition
    learner: LearnerState


class Checkpoints:
    def __init__(self, config: Config) -> None:
        self._config, self._root = config, Path(config.trainer.default_local_dir).expanduser().absolute()
        self.resume_from = self._find_resume_folder()
        self.start = Progress(0, DataPosition(), LearnerState(config.algorithm.kl_ctrl.kl_coef))
        if self.resume_from:
            self.start = self._read_progress(self.resume_from)
        later = [step for step in self._saved_steps() if step > self.start.step]
        if later and config.trainer.save_freq > 0 and not config.trainer.val_only:
            logger.warning("%s has checkpoints of steps %s. Saving one of those steps replaces it.", self._root, later)

    def restore(self, roles: Roles) -> None:
        if self.resume_from:
            for name, role in roles.trained.items():
                role.load(self.resume_from / name, self._contents_to_load()[name])
            logger.info("Resumed from %s.", self.resume_from)

    def save(self, progress: Progress, roles: Roles, tokenizer: Any, is_last: bool) -> None:
        """Older checkpoints go only after this one is complete and the marker names it."""
        folder = self._folder(progress.step)
        partial, replaced = self._root / ".saving", self._root / ".replaced"
        try:
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            for name, role in roles.trained.items():
                exports = "hf_model" in role.config.checkpoint.save_contents or (is_last and name == "actor")
                role.save(partial / name, export_weights=exports)
                tokenizer.save_pretrained(partial / name / "huggingface")
            manifest = {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)}
            write_atomically(partial / MANIFEST, [json.dumps(manifest, indent=2), "\n"])
            for path in partial.rglob("*"):
                flush_to_disk(path)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            write_atomically(self._root / MARKER, [str(progress.step)])
            shutil.rmtree(replaced, ignore_errors=True)
            self._prune(progress.step)
        except OSError as error:
            raise LockstepError(f"Cannot write {folder}. {summarize(error)}") from None

    def _folder(self, step: int) -> Path:
        return self._root / f"global_step_{step}"

    def _saved_steps(self) -> list[int]:
        """Read from the disk, so limits hold across restarts. A folder without our manifest is not ours to remove."""
        names = (re.fullmatch(r"global_step_(\d+)", path.parent.name) for path in self._root.glob(f"*/{MANIFEST}"))
        return sorted(int(name[1]) for name in names if name)

    def _prune(self, latest: int) -> None:
        trainer = self._config.trainer
        folders = [self._folder(step) for step in self._saved_steps() if step <= latest]
        for name, limit in [("actor", trainer.max_actor_ckpt_to_keep), ("critic", trainer.max_critic_ckpt_to_keep)]:
            for folder in [folder for folder in folders if (folder / name).is_dir()][:-limit] if limit else []:
                shutil.rmtree(folder / name)
                if [path.name for path in folder.iterdir()] == [MANIFEST]:
                    shutil.rmtree(folder)

    def _find_resume_folder(self) -> Path | None:
        trainer, marker = self._config.trainer, self._root / MARKER
        if trainer.resume_from_path is not None:
            folder = Path(trainer.resume_from_path).expanduser().absolute()
            if not folder.is_dir():
                raise LockstepError(f"trainer.resume_from_path: there is no folder {folder}.")
            return folder
        if trainer.resume_mode == "disable" or not marker.exists():
            return None
        step = marker.read_text(errors="replace").strip()
        if not step.isdecimal():
            raise LockstepError(f"{marker} must hold a step number, but holds {step!r:.40}. {_FRESH_START}")
        if not self._folder(int(step)).is_dir():
            logger.warning("%s names step %s, whose folder is gone. Starting afresh.", marker, step)
            return None
        return self._folder(int(step))

    def _contents_to_load(self) -> dict[str, set[CheckpointContent]]:
        config = self._config
        if config.trainer.val_only:
            return {"actor": {"model"}}
        roles = {"actor": config.actor_rollout_ref.actor, **({"critic": config.critic} if config.uses_critic else {})}
        # Resuming always takes the weights, and never from the export.
        return {name: {"model", *role.checkpoint.load_contents} - {"hf_model"} for name, role in roles.items()}

    def _read_progress(self, folder: Path) -> Progress:
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            if (version := manifest["format_version"]) != FORMAT_VERSION:
                raise LockstepError(f"{folder} has format {version}; this Lockstep reads {FORMAT_VERSION}. Upgrade it.")
            step, data, saved = manifest["step"], DataPosition(**manifest["data"]), LearnerState(**manifest["learner"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LockstepError(f"{folder} is not a Lockstep checkpoint. {summarize(error)}\n{_FRESH_START}") from None
        contents = self._contents_to_load()
        for name, wanted in contents.items():
            for content in sorted(wanted - {"extra"}):
                if not (folder / name / content).is_dir():
                    raise LockstepError(
                        f"{folder} has no {name}/{content}: it was not saved, or was pruned. {_FRESH_START}"
                    )
        control = self._config.algorithm.kl_ctrl
        coefficient = saved.kl_coefficient if control.type == "adaptive" else control.kl_coef
        schedules = {name: done for name, done in saved.schedule_steps.items() if "extra" in contents.get(name, ())}
        return Progress(step, data, LearnerState(coefficient, schedules))
