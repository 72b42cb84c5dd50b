"""Writes a checkpoint, whole or not at all."""

import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from configs.schema import Config
from configs.secrets import shareable_settings
from trainer.checkpoints.companions import Companions
from trainer.checkpoints.keeping import Keeper
from trainer.checkpoints.manifest import MARKER, Manifest, Progress, saved_steps, step_folder
from trainer.checkpoints.resume import Start
from trainer.durable import flush_to_disk, write_atomically
from workers.cluster.faults import WorkerLost
from workers.training.roster import Roles
from workers.training.safe_reading import fingerprint

logger = logging.getLogger("lockstep")


class Saver:
    def __init__(
        self, config: Config, start: Start, architectures: Mapping[str, Mapping[str, Any]], tokenizer: Any
    ) -> None:
        self._config = config
        self._root = config.trainer.run_folder
        roles = config.actor_rollout_ref
        self._companions = Companions(roles.model, roles.rollout, config.data.apply_chat_template_kwargs, tokenizer)
        self._run_id = start.run_id
        self._architectures = architectures
        self.keeper = Keeper(config.trainer, start.run_id)
        self._saved_at = time.monotonic()
        self.latest = start.progress.step if start.is_own else None  # The step of the marker's checkpoint.
        self.has_saved = False
        later = [step for step in saved_steps(self._root) if step > start.progress.step]
        if later and config.trainer.saves:
            logger.warning("%s has checkpoints of steps %s. Saving one of those steps replaces it.", self._root, later)

    @property
    def is_overdue(self) -> bool:
        minutes = self._config.trainer.save_interval_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, progress: Progress, roles: Roles, exports_actor: bool) -> None:
        """Older checkpoints go only after this one is complete and the marker names it."""
        folder = step_folder(self._root, progress.step)
        partial = self._root / ".saving"
        replaced = self._root / ".replaced"
        try:
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            self._write(partial, progress, roles, exports_actor)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            write_atomically(self._root / MARKER, [str(progress.step)])
            self.latest = progress.step
            self.has_saved = True
            self._saved_at = time.monotonic()
            shutil.rmtree(replaced, ignore_errors=True)
            self.keeper.prune(progress.step)
        except WorkerLost:
            raise
        except (OSError, LockstepError) as error:
            free = shutil.disk_usage(self._root).free
            shutil.rmtree(partial, ignore_errors=True)
            cause = str(error) if isinstance(error, LockstepError) else summarize(error)
            whole = "" if self.latest is None else f" {step_folder(self._root, self.latest)} is whole."
            raise LockstepError(
                f"Cannot save {folder}, with {free / 2**20:,.0f} MiB left on its disk.{whole} If the disk is full, "
                f"make room or set trainer.max_actor_ckpt_to_keep, and start the run again.\n{cause}"
            ) from None

    def _write(self, folder: Path, progress: Progress, roles: Roles, exports_actor: bool) -> None:
        files: dict[Path, str] = {}
        for name, role in roles.trained.items():
            exports = "hf_model" in role.config.checkpoint.save_contents or (exports_actor and name == "actor")
            files |= role.save(folder / name, export_weights=exports)
            files |= {path: fingerprint(path) for path in (folder / name).glob("lora_adapter/*")}
            try:
                self._companions.write(folder / name / "huggingface", name)
            except Exception as error:  # `tokenizers` raises no narrower kind.
                raise LockstepError(f"Cannot write the tokenizer. {summarize(error)}") from None
        # It also fails if a rank wrote to a disk that this node does not see.
        for path in {*files, *folder.rglob("*")}:
            flush_to_disk(path)
        fingerprints = {str(path.relative_to(folder)): files[path] for path in sorted(files)}
        Manifest(progress, self._run_id, shareable_settings(self._config), self._architectures, fingerprints).write(
            folder
        )
