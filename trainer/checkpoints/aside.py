"""Moves what a run would replace into `earlier/N`, before it writes anything.

Each folder has an `earlier/` of its own, so that a move is a rename, also where the folder is a mount.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from configs.leaves import leaves_of
from configs.schema import TrainerConfig
from trainer.checkpoints.keeping import BEST_MARKER
from trainer.checkpoints.manifest import MARKER
from trainer.checkpoints.resume import Start
from trainer.durable import write_atomically
from trainer.report.build import REPORT_NAME
from trainer.report.picking import SPLITS, excerpt_folder
from trainer.tracking.metrics_file import read_steps
from trainer.tracking.owners import DUMPS, EVENTS, Kind, Owner, tensorboard_folder

logger = logging.getLogger("lockstep")

EARLIER = "earlier"
_RECORDS = ("metrics.jsonl", "run.json", REPORT_NAME)
_OTHER_FILES = (MARKER, BEST_MARKER, ".report", "servers", "profile")


@dataclass(frozen=True)
class _Batch:
    """Files of one folder, which may be outside the run's."""

    kind: Kind
    folder: Path
    files: list[Path]
    owner: Owner | None


class Clearing:
    """Making one changes nothing on the disk."""

    def __init__(self, config: TrainerConfig, start: Start) -> None:
        self._config = config
        self._start = start
        self._root = config.run_folder.resolve()
        self._step = start.progress.step
        self._old_dumps = list(_dump_folders_of(self._root).values())
        if config.val_only:  # Evaluations of different steps add up to a curve.
            self._is_whole = any(line["step"] == self._step for line in read_steps(self._root))
        else:
            self._is_whole = not start.is_own
        steps = _step_folders(self._root)
        later = [folder for step, folder in steps.items() if step > self._step]
        # After a crash, a run repeats steps that it has not saved. That is still the same run.
        self._goes_back = not (self._is_whole or config.val_only) and bool(later or config.resume_from_path)
        self._own_files: list[Path] = []
        if self._is_whole and (steps or (self._root / "run.json").exists() or (self._root / "metrics.jsonl").exists()):
            backups = [path for path in self._root.glob("metrics.*.jsonl") if path.suffixes[0][1:].isdecimal()]
            named = [self._root / name for name in (*_OTHER_FILES, *_RECORDS)]
            self._own_files = [*steps.values(), *backups, *filter(Path.exists, named)]
        elif self._goes_back:
            self._own_files = [*later, *self._later_records(later)]
        self._batches = [batch for batch in self._find_batches() if batch.files]

    @property
    def folders(self) -> list[Path]:
        """Those from which something will be moved."""
        own = [self._root] if self._own_files else []
        return list(dict.fromkeys([*own, *(self._home_of(batch.folder) for batch in self._batches)]))

    def refuse_moving_inputs(self, settings: Mapping[str, Any]) -> None:
        moved = {*self._own_files, *(file for batch in self._batches for file in batch.files)}
        for key, name in _named_paths(settings):
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It is no path.
                path = Path(name).expanduser().resolve()
                if moved & {path, *path.parents}:
                    raise LockstepError(
                        f"{key}: {name} belongs to an earlier run, which this one would move aside. Give "
                        "trainer.experiment_name or trainer.default_local_dir, and any dump folders, a new value."
                    )

    def carry_out(self) -> None:
        """Also marks the folders of dumps and events as this run's."""
        try:
            if folders := self.folders:
                names = (Path(EARLIER, str(number)) for number in itertools.count(1))
                place = next(
                    name for name in names if not any((each / name).exists() for each in (self._root, *folders))
                )
                self._move(place)
                where = " and ".join(str(folder / place) for folder in folders)
                logger.warning("This run would have replaced earlier results. They are now in %s.", where)
            if not self._config.val_only:
                for kind, folder in self._outputs():
                    with contextlib.suppress(OSError, LockstepError):  # Whatever writes there reports that.
                        Owner(self._start.run_id, self._root).write(kind, folder)
        except OSError as error:
            raise LockstepError(
                f"Cannot move an earlier run's files aside. {summarize(error)}\n"
                "Give trainer.experiment_name or trainer.default_local_dir, and any dump folders, a new value."
            ) from None

    def _outputs(self) -> Iterator[tuple[Kind, Path]]:
        for folder in self._config.dump_folders.values():
            yield DUMPS, folder.resolve()
        if "tensorboard" in self._config.logger and not self._config.val_only:
            yield EVENTS, tensorboard_folder(self._config).resolve()

    def _find_batches(self) -> Iterator[_Batch]:
        outputs = list(self._outputs())
        if self._is_whole:
            outputs += [(DUMPS, folder) for folder in self._old_dumps if folder.is_relative_to(self._root)]
        for kind, folder in dict.fromkeys(outputs):
            owner = Owner.read(kind, folder)
            files = kind.files_in(folder)
            if self._config.val_only:
                if not (self._is_whole and folder in self._old_dumps):
                    files = [file for file in files if int(file.stem) == self._step]
            elif self._is_continued(kind, folder, owner):
                # TensorBoard hides the steps that are repeated, and replaces nothing.
                files = [file for file in files if self._goes_back and kind is DUMPS and int(file.stem) > self._step]
            yield _Batch(kind, folder, files, owner)

    def _is_continued(self, kind: Kind, folder: Path, owner: Owner | None) -> bool:
        if owner:
            return owner.run_id == self._start.run_id
        return self._start.is_own and (kind is EVENTS or folder in self._old_dumps)  # Format 1 marked no folders.

    def _later_records(self, later: list[Path]) -> Iterator[Path]:
        for split in SPLITS:
            yield from (
                file for file in DUMPS.files_in(excerpt_folder(self._root, split)) if int(file.stem) > self._step
            )
        best = self._root / BEST_MARKER
        if best.exists() and f"global_step_{best.read_text().strip()}" in {folder.name for folder in later}:
            yield best

    def _home_of(self, folder: Path) -> Path:
        return self._root if folder.is_relative_to(self._root) else folder

    def _move(self, place: Path) -> None:
        archive = self._root / place
        new_places = {}
        for batch in self._batches:
            home = self._home_of(batch.folder)
            new_places[batch.folder] = home / place / batch.folder.relative_to(home)
            for file in batch.files:
                _rename(file, new_places[batch.folder] / file.name)
            if batch.kind is DUMPS and batch.owner and batch.owner.run_folder != self._root:
                _follow_dumps(batch.owner.run_folder, batch.owner.run_folder, new_places)
        for path in self._own_files:
            _rename(path, archive / path.relative_to(self._root))
        if self._goes_back:
            archive.mkdir(parents=True, exist_ok=True)
            for record in filter(Path.exists, (self._root / name for name in _RECORDS)):
                shutil.copy2(record, archive)
            write_atomically(self._root / MARKER, [str(self._step)])
        _follow_dumps(self._root, archive, new_places)
        if self._is_whole:
            self._hand_over_dumps_left_behind(archive)

    def _hand_over_dumps_left_behind(self, archive: Path) -> None:
        for folder in self._old_dumps:
            owner = Owner.read(DUMPS, folder)
            if owner and owner.run_folder == self._root:
                Owner(owner.run_id, archive).write(DUMPS, folder)


def _step_folders(root: Path) -> dict[int, Path]:
    """The latest last, so that a move that is cut short leaves the run's best claim to be resumed."""
    matches = (re.fullmatch(r"global_step_(\d+)", path.name) for path in root.glob("global_step_*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))


def _named_paths(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in leaves_of(settings).items():
        if key.endswith(("path", "_files")):
            names = value if isinstance(value, list) else [value]
            yield from ((key, name) for name in names if name and isinstance(name, str))


def _rename(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, target)


def _dump_folders_of(run_folder: Path) -> dict[str, Path]:
    try:
        places = json.loads((run_folder / "run.json").read_bytes())["dumps"]
        return {split: (run_folder / place).resolve() for split, place in places.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _follow_dumps(old_folder: Path, new_folder: Path, new_places: Mapping[Path, Path]) -> None:
    """Makes a run's `run.json`, which has gone from the old folder to the new, name the places of its dumps again."""
    path = new_folder / "run.json"
    # A run without a readable one has no report to mend.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, LockstepError):
        description = json.loads(path.read_bytes())
        for split, place in description["dumps"].items():
            before = (old_folder / place).resolve()
            description["dumps"][split] = os.path.relpath(new_places.get(before, before), new_folder)
        write_atomically(path, [json.dumps(description, indent=2), "\n"])
