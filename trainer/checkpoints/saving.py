"""Writes a checkpoint, whole or not at all, while training goes on. One is written at a time."""

import contextlib
import copy
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from configs.errors import LockstepError, summarize
from configs.schema import TrainerConfig
from trainer.checkpoints.exports.companions import Companions
from trainer.checkpoints.keeping import Keeper, Validated
from trainer.checkpoints.manifest import MARKER, Manifest, Progress, step_folder
from trainer.checkpoints.resume import Identity, Start
from trainer.checkpoints.writing import Overdue, Writing
from trainer.collection.ledger.entries import Ledger
from trainer.collection.ledger.table import TABLE, write_table
from trainer.collection.unfinished import UNFINISHED, write_unfinished
from trainer.durable import write_atomically
from trainer.step_log import Metrics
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
        self._writing: Writing | None = None
        self.latest = start.progress.step if start.is_own else None  # The step of the marker's checkpoint.
        self.last_begun = self.latest  # It may still be on its way to the disk.
        self.has_saved = False
        self.has_failed = False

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
        """Returns as soon as the roles and the ledger may change. `wait` returns when the step is on the disk."""
        self.wait()
        self.last_begun = progress.step
        progress = copy.deepcopy(progress)  # The step's metrics are still being added to.
        writing = Writing(step_folder(self._root, progress.step), self._config.save_timeout)
        with self._noting_failure(writing), self._removing_on_failure(writing):
            writing.remove_leftovers()
            self._export(writing.partial, roles, exports_actor)
            if ledger:
                ledger.rewind(progress.step)
                write_table(ledger, writing.partial / TABLE, self._config.solved_above)
            for name, role in roles.trained.items():
                writing.add(role.start_writing(writing.partial / name))
                role.rest()
        writing.go_on_in_the_background(lambda: self._complete(writing, progress, is_provisional))
        self._writing = writing
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Raises if the checkpoint that was being written has failed."""
        writing, self._writing = self._writing, None
        if writing:
            with self._noting_failure(writing):
                writing.wait()

    def check(self) -> None:
        """`wait`, if that takes no time."""
        if self._writing and self._writing.is_over:
            self.wait()

    def is_among_best(self, step: int, validation: Metrics) -> bool:
        if not self._config.keep_best.metric:
            return False
        self.wait()  # The step that is being written may be a rival.
        return self.keeper.is_among_best(step, validation)

    def record(self, step: int, validated: Validated) -> None:
        """Of the step that was last begun."""
        if not (self._writing and self._writing.offer(validated)):
            self.wait()
            self.keeper.record(step, validated)

    def _export(self, folder: Path, roles: Roles, exports_actor: bool) -> None:
        """Not in the background: the ranks gather its weights together, and no one host need have room for them."""
        for name, role in roles.trained.items():
            exports = "hf_model" in role.config.checkpoint.save_contents or (exports_actor and name == "actor")
            role.export(folder / name, with_weights=exports)
            try:
                self._companions.write(folder / name / "huggingface", name)
            except Exception as error:  # `tokenizers` raises no narrower kind.
                raise LockstepError(f"Cannot write the tokenizer. {summarize(error)}") from None

    def _complete(self, writing: Writing, progress: Progress, is_provisional: bool) -> None:
        """In the background. Older checkpoints go only after this one is complete and the marker names it."""
        partial = writing.partial
        with self._removing_on_failure(writing):
            if progress.unfinished:
                write_unfinished(progress.unfinished, partial / UNFINISHED)
            files = writing.finish_states()
            for pattern in ("*/lora_adapter/*", TABLE, UNFINISHED):
                files |= {path: fingerprint(path) for path in partial.glob(pattern)}
            names = {str(path.relative_to(partial)): files[path] for path in sorted(files)}
            self._manifest(progress, names, is_provisional).write(partial)
            if validated := writing.seal():  # The metrics show that validation, so no resume would make up for it.
                self.keeper.write_record(partial, validated)
            writing.publish()
            if validated:
                self.keeper.mark_best(progress.step)
            write_atomically(self._root / MARKER, [str(progress.step)])
            self.latest = progress.step
            self.has_saved = True
            logger.info("Saved %s, which took %.1f s to write.", writing.folder, writing.age)
            writing.remove_leftovers()
            self.keeper.prune(progress.step)

    @contextlib.contextmanager
    def _noting_failure(self, writing: Writing) -> Iterator[None]:
        self.has_failed = True  # Unless the block ends well.
        try:
            yield
        except Overdue as error:
            raise LockstepError(f"Cannot save {writing.folder}.{self._what_is_whole()}\n{error}") from None
        self.has_failed = False

    @contextlib.contextmanager
    def _removing_on_failure(self, writing: Writing) -> Iterator[None]:
        """At once, since the step that is running needs the disk too."""
        try:
            yield
        except (WorkerLost, Overdue):
            raise
        except (OSError, LockstepError) as error:
            free = shutil.disk_usage(self._root).free
            shutil.rmtree(writing.partial, ignore_errors=True)
            cause = str(error) if isinstance(error, LockstepError) else summarize(error)
            raise LockstepError(
                f"Cannot save {writing.folder}, with {free / 2**20:,.0f} MiB left on its disk.{self._what_is_whole()} "
                "If the disk is full, make room or set trainer.max_actor_ckpt_to_keep, and start the run again."
                f"\n{cause}"
            ) from None

    def _what_is_whole(self) -> str:
        return "" if self.latest is None else f" {step_folder(self._root, self.latest)} is whole."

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
