"""Moves what a run would replace into `earlier/N`, before it writes anything.

Each folder has an `earlier/` of its own, so that a move is a rename, also where the folder is a mount.
"""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from configs.leaves import leaves_of
from configs.schema import TrainerConfig
from trainer.checkpoints.folders.displaced import RECORDS, Displaced, output_folders
from trainer.checkpoints.manifest import MARKER
from trainer.checkpoints.resume import Start
from trainer.durable import write_atomically
from trainer.tracking.owners import DUMPS, Owner

logger = logging.getLogger("lockstep")

EARLIER = "earlier"


class Clearing:
    """Making one changes nothing on the disk."""

    def __init__(self, config: TrainerConfig, start: Start) -> None:
        self._config = config
        self._start = start
        self._root = config.run_folder.resolve()
        self._displaced = Displaced(config, start)

    @property
    def folders(self) -> list[Path]:
        """Those from which something will be moved."""
        folders = [self._root] if self._displaced.own_files or self._displaced.drops_metrics else []
        folders += [self._home_of(output.folder) for output in self._displaced.outputs]
        return list(dict.fromkeys(folders))

    def refuse_moving_inputs(self, settings: Mapping[str, Any]) -> None:
        moved = self._displaced.paths
        for key, name in _named_paths(settings):
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It is no path.
                if moved & _way_to(Path(name).expanduser()):
                    raise LockstepError(
                        f"{key}: {name} belongs to an earlier run, which this one would move aside. Give "
                        "trainer.experiment_name or trainer.default_local_dir, and any dump folders, a new value."
                    )
        checkpoint = self._start.folder
        if checkpoint and moved & _way_to(checkpoint):
            raise LockstepError(
                f"{checkpoint} is a link to a step in another folder. To go on with this run, put the step itself "
                f"there. To start a new one from it, set trainer.resume_from_path to {checkpoint.resolve()}."
            )

    def carry_out(self) -> None:
        """Also marks the folders of dumps and events as this run's."""
        try:
            if self.folders:
                place = self._free_place()
                self._move(place)
                where = " and ".join(str(folder / place) for folder in self.folders)
                logger.warning("This run would have replaced earlier results. They are now in %s.", where)
            if not self._config.val_only:
                self._mark_output_folders()
        except OSError as error:
            raise LockstepError(
                f"Cannot move an earlier run's files aside. {summarize(error)}\n"
                "Give trainer.experiment_name or trainer.default_local_dir, and any dump folders, a new value."
            ) from None

    def _free_place(self) -> Path:
        """The first `earlier/N` that none of the folders has."""
        folders = [self._root, *self.folders]
        number = 1
        while any((folder / EARLIER / str(number)).exists() for folder in folders):
            number += 1
        return Path(EARLIER, str(number))

    def _mark_output_folders(self) -> None:
        for kind, folder in output_folders(self._config):
            with contextlib.suppress(OSError, LockstepError):  # Whatever writes there reports that.
                Owner(self._start.run_id, self._root).write(kind, folder)

    def _home_of(self, folder: Path) -> Path:
        return self._root if folder.is_relative_to(self._root) else folder

    def _move(self, place: Path) -> None:
        archive = self._root / place
        new_places = self._move_outputs(place)
        for path in self._displaced.own_files:
            _rename(path, archive / path.relative_to(self._root))
        if self._displaced.goes_back:
            self._copy_records(archive)
            write_atomically(self._root / MARKER, [str(self._start.progress.step)])
        _follow_dumps(self._root, archive, new_places)
        if self._displaced.is_whole_run:
            self._hand_over_dumps_left_behind(archive)

    def _move_outputs(self, place: Path) -> dict[Path, Path]:
        """Returns where each folder's files have gone."""
        new_places = {}
        for output in self._displaced.outputs:
            home = self._home_of(output.folder)
            new_places[output.folder] = home / place / output.folder.relative_to(home)
            for file in output.files:
                _rename(file, new_places[output.folder] / file.name)
            if output.kind is DUMPS and output.owner and output.owner.run_folder != self._root:
                _follow_dumps(output.owner.run_folder, output.owner.run_folder, new_places)
        return new_places

    def _copy_records(self, archive: Path) -> None:
        archive.mkdir(parents=True, exist_ok=True)
        for name in RECORDS:
            if (self._root / name).exists():
                shutil.copy2(self._root / name, archive)

    def _hand_over_dumps_left_behind(self, archive: Path) -> None:
        for folder in self._displaced.old_dump_folders:
            owner = Owner.read(DUMPS, folder)
            if owner and owner.run_folder == self._root:
                Owner(owner.run_id, archive).write(DUMPS, folder)


def _named_paths(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in leaves_of(settings).items():
        if key.endswith(("path", "_files")):
            names = value if isinstance(value, list) else [value]
            yield from ((key, name) for name in names if name and isinstance(name, str))


def _way_to(path: Path) -> set[Path]:
    """The file, and the folders and links that lead to it."""
    target = path.resolve()
    as_named = {part.parent.resolve() / part.name for part in (path, *path.parents)}
    return {target, *target.parents, *as_named}


def _rename(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, target)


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
