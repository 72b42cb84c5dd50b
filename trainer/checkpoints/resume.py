"""Where a run starts: which checkpoint, what is taken from it, and what the new config changes."""

import contextlib
import dataclasses
import logging
import shlex
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.leaves import leaves_of
from configs.roles import RoleSpec
from configs.schema import DataConfig, KLControlConfig, TrainerConfig
from configs.sections import MODEL
from configs.user_code import given
from rollout.prompts import Row
from trainer.checkpoints.folders.foreign import refuse_if_verls, refuse_verls_run_folder
from trainer.checkpoints.identity.origin import RunOrigin, other_models
from trainer.checkpoints.identity.settings import training_changes
from trainer.checkpoints.manifest import MARKER, Damaged, Manifest, Progress, saved_steps, step_folder
from trainer.collection.ledger.entries import Ledger
from trainer.collection.ledger.table import TABLE, read_table
from trainer.collection.source import SourceState
from trainer.collection.unfinished import UNFINISHED, read_unfinished
from trainer.data.stream import DataPosition
from trainer.learning.learner import LearnerState
from workers.roles.roster import Roles

logger = logging.getLogger("lockstep")

_FRESH_START = "To start afresh, change trainer.experiment_name or set trainer.resume_mode=disable."
_NOT_OF_THE_RUN = ("trainer.resume_", "trainer.dry_run")


@dataclass(frozen=True)
class Identity:
    """What a checkpoint records of its run, and a resume compares."""

    settings: Mapping[str, Any]  # Without credentials.
    architectures: Mapping[str, Mapping[str, Any]]  # By role.
    origin: RunOrigin
    code: Mapping[str, str] = field(default_factory=dict)  # Digests of the user's files and given objects.


@dataclass(frozen=True)
class Start:
    progress: Progress
    run_id: str
    folder: Path | None = None
    contents: Mapping[str, set[str]] = field(default_factory=dict)  # To load, by role.
    saved: Manifest | None = None
    is_own: bool = False  # The checkpoint is in the run's own folder.
    inherited: Mapping[str, str] = field(default_factory=dict)  # As in a manifest.
    departures: Sequence[str] = ()  # What makes it train otherwise than the checkpoint's run. `compared` finds them.
    has_other_rows: bool = False  # Likewise.

    @property
    def export_advice(self) -> str:
        """A sentence to append, if the checkpoint holds no export."""
        if self.folder is None or any(self.folder.glob("actor/huggingface/*.safetensors")):
            return ""
        command = f"python -m trainer.export {shlex.quote(str(self.folder))} my_model"
        return f"\nThat step has no export. To write one: {command}"

    def changes(self, now: Identity) -> list[str]:
        if self.saved is None:
            return []
        old = leaves_of(self.saved.settings)
        new = leaves_of(now.settings)
        keys = [key for key in old | new if not key.startswith(_NOT_OF_THE_RUN) and old.get(key) != new.get(key)]
        changes = [f"{key}: {old.get(key)!r:.200} -> {new.get(key)!r:.200}" for key in keys]
        return changes + self.code_changes(self.saved, now)

    @staticmethod
    def code_changes(saved: Manifest, now: Identity) -> list[str]:
        changes = []
        for location in {**saved.code, **now.code}:
            before = saved.code.get(location)
            after = now.code.get(location)
            # A file that comes or goes shows in whatever names it. No setting need name a given agent or format.
            is_comparable = location.startswith(given.SCHEME) or None not in (before, after)
            if is_comparable and before != after:
                changes.append(f"{location}: its code has changed")
        return changes

    def report_changes(self, now: Identity, val_only: bool) -> None:
        shown = f"{MODEL}." if val_only else ""
        changes = [change for change in self.changes(now) if change.startswith(shown)]
        if changes:
            logger.info("The new config wins over the checkpoint's:\n  %s", "\n  ".join(changes))

    def check_architectures(self, current: Mapping[str, Mapping[str, Any]]) -> None:
        if self.saved is None:
            return
        for role in self.contents:
            old = self.saved.architectures[role]
            new = current[role]
            different = [f"{name} {old[name]}, not {new.get(name)}" for name in old if old[name] != new.get(name)]
            if different:
                raise LockstepError(
                    f"The {role} in {self.folder} has another architecture: {'; '.join(different)}. "
                    f"Give the model and LoRA settings that it was trained with. {_FRESH_START}"
                )

    def compared(
        self,
        trainer: TrainerConfig,
        data: DataConfig,
        models: Mapping[str, RoleSpec],
        now: Identity,
        rows: Sequence[Row],
    ) -> "Start":
        """Whoever names a checkpoint means that one. One that was only found must be of this run."""
        if self.saved is None:
            return self
        differences = []
        inherited = dict(self.inherited)
        for role in self.contents:
            if other := other_models(self.saved, models, [role], may_download=not trainer.dry_run):
                differences += other
                inherited[role] = str(self.folder)
        other_rows = [] if trainer.val_only else now.origin.other_rows(self.saved, data, rows)
        differences += other_rows
        run_id = self.run_id
        if differences:
            self._refuse_unless_named(trainer, differences)
            run_id = _new_run_id()  # So that keep limits spare the other run's steps, also in its own folder.
        changes = training_changes(self.saved, now.settings) + self.code_changes(self.saved, now)
        return dataclasses.replace(
            self, run_id=run_id, inherited=inherited, departures=differences + changes, has_other_rows=bool(other_rows)
        )

    def _refuse_unless_named(self, trainer: TrainerConfig, differences: Sequence[str]) -> None:
        listed = "".join(f"\n  {difference}." for difference in differences)
        if trainer.resume_from_path:
            logger.warning(
                "Taking the weights of %s, as trainer.resume_from_path asks, although:%s", self.folder, listed
            )
            return
        raise LockstepError(
            f"{self.folder} is of another run:{listed}\n{_FRESH_START} Either keeps that run.\n"
            "To go on from its weights even so, set trainer.resume_mode=resume_path "
            f"trainer.resume_from_path={shlex.quote(str(self.folder))}"
        )

    def restore(self, roles: Roles) -> None:
        if self.folder:
            for name, contents in self.contents.items():
                roles.trained[name].load(self.folder / name, contents)
            logger.info("Resumed from %s.", self.folder)

    def source_state(self, position: DataPosition) -> SourceState:
        """Without the ledger. `position` is where the run goes on, which in other rows has nothing unfinished."""
        unfinished = read_unfinished(self.folder / UNFINISHED) if self.folder and position.unfinished else []
        return SourceState(position, self.progress.batch_policy, unfinished)

    def ledger_of(self, rows: Sequence[Row]) -> Ledger:
        step = self.progress.step
        if self.folder is None or self.saved is None:
            return Ledger(rows, step)
        if TABLE not in self.saved.files:
            logger.info("%s has no ledger of prompts, so the ledger begins with step %d.", self.folder, step + 1)
            return Ledger(rows, step)
        return read_table(self.folder / TABLE, rows, step, self.has_other_rows)


def models_of(roles: Sequence[RoleSpec]) -> dict[str, RoleSpec]:
    """Those that the run trains or evaluates, by role."""
    return {role.name: role for role in roles if role.trains}


def find_start(
    trainer: TrainerConfig, roles: Sequence[RoleSpec], kl_control: KLControlConfig, is_restart: bool = False
) -> Start:
    """`is_restart`: this process has saved a checkpoint, and wants all of it back, whatever the resume settings are."""
    root = trainer.run_folder
    ignores_own_folder = trainer.val_only and (trainer.resume_from_path or trainer.resume_mode == "disable")
    if not ignores_own_folder:
        refuse_verls_run_folder(root)
    if trainer.resume_from_path is not None and not is_restart:
        return _start_from(_named_step(trainer.resume_from_path), trainer, roles, kl_control, is_restart)
    steps = _steps_to_try(root) if is_restart or trainer.resume_mode == "auto" else []
    if trainer.val_only and _holds_another_model(trainer, steps, roles):
        steps = []
    damage = None
    for step in steps:
        try:
            return _start_from(step_folder(root, step), trainer, roles, kl_control, is_restart)
        except Damaged as error:
            logger.warning("%s%s", error, "" if step == steps[-1] else " Trying the one before it.")
            damage = error
    if damage:
        raise LockstepError(f"{root} has no whole checkpoint. {damage}\n{_FRESH_START}")
    return Start(Progress(0, DataPosition(), LearnerState(kl_control.kl_coef)), _new_run_id())


def _named_step(resume_from_path: str) -> Path:
    folder = Path(resume_from_path).expanduser().absolute()
    if not folder.is_dir():
        raise LockstepError(f"trainer.resume_from_path: there is no folder {folder}.")
    refuse_if_verls(folder, "remove trainer.resume_from_path and trainer.resume_mode")
    if steps := saved_steps(folder):
        raise LockstepError(f"trainer.resume_from_path must name one step, such as {step_folder(folder, steps[-1])}.")
    return folder


def _holds_another_model(trainer: TrainerConfig, steps: Sequence[int], roles: Sequence[RoleSpec]) -> bool:
    root = trainer.run_folder
    for step in steps:
        with contextlib.suppress(Damaged):
            saved = Manifest.read(step_folder(root, step))
            differences = other_models(saved, models_of(roles), ["actor"], may_download=not trainer.dry_run)
            if "actor" in saved.inherited:
                differences.append(f"its weights came from {saved.inherited['actor']}, which is of another model")
            if differences:
                logger.info("Evaluating the model as it is named, and no checkpoint in %s: %s.", root, differences[0])
            return bool(differences)
    return False


def _steps_to_try(root: Path) -> list[int]:
    """The marker's step or else the latest, and then the earlier ones of the same run."""
    steps = saved_steps(root)[::-1]
    named = _marked_step(root)
    if named is not None:
        steps = [step for step in steps if step < named]
        if step_folder(root, named).is_dir():
            steps.insert(0, named)
        else:
            logger.warning("%s names step %d, whose folder is gone.", root / MARKER, named)
    run_ids = {step: _run_id(root, step) for step in steps}
    run_id = next(filter(None, run_ids.values()), None)
    return [step for step in steps if run_ids[step] in (run_id, None)]


def _marked_step(root: Path) -> int | None:
    marker = root / MARKER
    if not marker.exists():
        return None
    text = marker.read_text(errors="replace").strip()
    if not text.isdecimal():
        logger.warning("%s must hold a step number, but holds %.40r. Taking the latest step.", marker, text)
        return None
    return int(text)


def _run_id(root: Path, step: int) -> str | None:
    try:
        return Manifest.read(step_folder(root, step)).run_id
    except Damaged:
        return None


def _new_run_id() -> str:
    return uuid.uuid4().hex[:16]


def _start_from(
    folder: Path, trainer: TrainerConfig, roles: Sequence[RoleSpec], control: KLControlConfig, is_restart: bool
) -> Start:
    saved = Manifest.read(folder)
    is_own = folder.resolve().parent == trainer.run_folder.resolve()
    contents = _contents_to_load(folder, saved, roles, trainer.val_only, is_restart)
    for role, own in contents.items():
        saved.verify(folder, [f"{role}/{content}" for content in own])
    if not trainer.val_only:
        saved.verify(folder, [TABLE, UNFINISHED])
    learner = saved.progress.learner
    before = saved.settings.get("algorithm", {}).get("kl_ctrl", {})
    goes_on_adapting = control.type == "adaptive" and before.get("kl_coef") == control.kl_coef
    state = LearnerState(
        learner.kl_coefficient if goes_on_adapting else control.kl_coef,
        {role: done for role, done in learner.schedule_steps.items() if "extra" in contents.get(role, ())},
        {role: count for role, count in learner.skipped_steps.items() if role in contents},
    )
    progress = dataclasses.replace(saved.progress, learner=state)
    run_id = saved.run_id if is_own else _new_run_id()
    inherited = {role: source for role, source in saved.inherited.items() if role in contents}
    return Start(progress, run_id, folder, contents, saved, is_own, inherited)


def _contents_to_load(
    folder: Path, saved: Manifest, roles: Sequence[RoleSpec], val_only: bool, is_restart: bool
) -> dict[str, set[str]]:
    contents: dict[str, set[str]] = {}
    for role in roles:
        name = role.name
        if role.update is None:
            continue
        if name != "actor" and name not in saved.architectures:
            logger.warning("The run that saved %s had no %s. The %s starts from %s.", folder, name, name, role.path_key)
            continue
        if not saved.has(f"{name}/model"):
            raise LockstepError(f"{folder} has no {name}/model: checkpoint.save_contents left it out. {_FRESH_START}")
        if not (folder / name).is_dir():
            raise Damaged(f"{folder} has no {name} any more: a keep limit has removed it, or someone has.")
        checkpoint = role.update.checkpoint
        asked = checkpoint.save_contents if is_restart else checkpoint.load_contents
        # The weights are always taken, and never from the export.
        contents[name] = {"model"}
        if not val_only:
            contents[name].update(content for content in asked if content != "hf_model")
        if "optimizer" in contents[name] and not saved.has(f"{name}/optimizer"):
            logger.warning("%s was saved without the %s's optimizer, which starts afresh.", folder, name)
            contents[name].remove("optimizer")
    return contents
