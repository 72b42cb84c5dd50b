"""Writes a checkpoint, whole or not at all."""

import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from configs.errors import LockstepError, summarize
from configs.schema import TrainerConfig
from trainer.checkpoints.exports.companions import Companions
from trainer.checkpoints.keeping import Keeper
from trainer.checkpoints.manifest import MARKER, Manifest, Progress, step_folder
from trainer.checkpoints.resume import Identity, Start
from trainer.collection.ledger.entries import Ledger
from trainer.collection.ledger.table import TABLE, write_table
from trainer.durable import flush_to_disk, write_atomically
from workers.cluster.faults import WorkerLost
from workers.roles.roster import Roles
from workers.training.safe_reading import fingerprint

logger = logging.getLogger("lockstep")


class Saver:
    def __init__(self, config: TrainerConfig, start: Start, identity: Identity, companions: Companions) -> None:
        self._config = config
        self._root = config.run_folder
        self._identity = identity
        self._companions = companions
        self._run_id = start.run_id
        self._inherited = start.inherited
        self.keeper = Keeper(config, start.run_id)
        self._saved_at = time.monotonic()
        self.latest = start.progress.step if start.is_own else None  # The step of the marker's checkpoint.
        self.has_saved = False
        self.last_tried: int | None = None

    @property
    def is_overdue(self) -> bool:
        minutes = self._config.minutes_between_saves
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    @property
    def keeps_clock_saves(self) -> bool:
        return self._config.save_interval_minutes != "auto"

    def say_how_to_go_on(self) -> None:
        trainer = self._config
        if self.latest and not trainer.val_only:
            change = "" if trainer.resume_mode == "auto" else " without trainer.resume_mode and resume_from_path"
            logger.info("Step %d is saved. The same command%s goes on from there.", self.latest, change)

    def save(
        self,
        progress: Progress,
        roles: Roles,
        exports_actor: bool,
        is_provisional: bool = False,
        ledger: Ledger | None = None,
    ) -> None:
        """Older checkpoints go only after this one is complete and the marker names it."""
        self.last_tried = progress.step
        folder = step_folder(self._root, progress.step)
        partial = self._root / ".saving"
        replaced = self._root / ".replaced"
        try:
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            files = self._write(partial, roles, exports_actor)
            if ledger:
                ledger.rewind(progress.step)
                write_table(ledger, partial / TABLE, self._config.solved_above)
                files[TABLE] = fingerprint(partial / TABLE)
            self._manifest(progress, files, is_provisional).write(partial)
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

    def _manifest(self, progress: Progress, files: Mapping[str, str], is_provisional: bool) -> Manifest:
        run = self._identity
        origin = run.origin.digests()
        return Manifest(
            progress,
            self._run_id,
            run.settings,
            run.architectures,
            files,
            origin,
            is_provisional,
            run.code,
            self._inherited,
        )

    def _write(self, folder: Path, roles: Roles, exports_actor: bool) -> dict[str, str]:
        """Returns the fingerprints of the files that a resume reads."""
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
        return {str(path.relative_to(folder)): files[path] for path in sorted(files)}
