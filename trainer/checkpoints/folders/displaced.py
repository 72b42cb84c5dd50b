"""Finds the files that a run would replace. It changes nothing on the disk."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from configs.schema import TrainerConfig
from trainer.checkpoints.identity.settings import training_changes
from trainer.checkpoints.keeping import BEST_MARKER
from trainer.checkpoints.manifest import MARKER, step_named
from trainer.checkpoints.resume import Start
from trainer.collection.ledger.table import TABLE
from trainer.report.build import REPORT_NAME
from trainer.report.picking import SPLITS, excerpt_folder
from trainer.tracking.evaluations import EVALUATIONS, evaluations_after
from trainer.tracking.ledger_files import SUMMARY
from trainer.tracking.metrics_file import read_steps
from trainer.tracking.owners import DUMPS, EVENTS, Kind, Owner, tensorboard_folder

RECORDS = ("metrics.jsonl", "run.json", REPORT_NAME, TABLE, SUMMARY)
_OTHER_FILES = (MARKER, BEST_MARKER, ".report", "servers", "profile", EVALUATIONS)


@dataclass(frozen=True)
class OutputFiles:
    """Dumps or events of one folder, which may be outside the run's."""

    kind: Kind
    folder: Path
    files: list[Path]
    owner: Owner | None


class Displaced:
    """`own_files` are those of the run's folder, and `outputs` are the dumps and events."""

    def __init__(self, config: TrainerConfig, start: Start) -> None:
        self._config = config
        self._start = start
        self._root = config.run_folder.resolve()
        self._step = start.progress.step
        self.old_dump_folders = list(_dump_folders_of(self._root).values())
        self.is_whole_run = self._replaces_whole_run()
        self.goes_back = self._goes_back()
        self.drops_metrics = self.goes_back and any(line["step"] > self._step for line in read_steps(self._root))
        self.own_files = self._find_own_files()
        self.outputs = [output for output in self._find_outputs() if output.files]

    @property
    def paths(self) -> set[Path]:
        paths = set(self.own_files)
        for output in self.outputs:
            paths.update(output.files)
        return paths

    def _replaces_whole_run(self) -> bool:
        if self._config.val_only:  # Evaluations of different steps add up to a curve.
            return any(line["step"] == self._step for line in read_steps(self._root))
        return not self._start.is_own

    def _goes_back(self) -> bool:
        """After a crash, a run repeats steps that it has not saved. It is the same run if it trains the same way."""
        if self.is_whole_run or self._config.val_only:
            return False
        return bool(
            self._later_steps() or self._config.resume_from_path or self._start.departures or self._had_departed()
        )

    def _had_departed(self) -> bool:
        """Whether the run that last wrote here trained otherwise than the checkpoint's."""
        saved = self._start.saved
        try:
            settings = json.loads((self._root / "run.json").read_bytes())["config"]
            return saved is not None and bool(training_changes(saved, settings))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return False

    def _later_steps(self) -> list[Path]:
        return [folder for step, folder in _step_folders(self._root) if step > self._step]

    def _later_dumps(self, files: list[Path]) -> list[Path]:
        return [file for file in files if int(file.stem) > self._step]

    def _find_own_files(self) -> list[Path]:
        if self.is_whole_run:
            return _files_of_run(self._root)
        if not self.goes_back:
            return []
        later_steps = self._later_steps()
        files = [*later_steps, *evaluations_after(self._root, self._step)]
        for split in SPLITS:
            files += self._later_dumps(DUMPS.files_in(excerpt_folder(self._root, split)))
        best = self._root / BEST_MARKER
        if best.exists() and self._root / f"global_step_{best.read_text().strip()}" in later_steps:
            files.append(best)
        return files

    def _find_outputs(self) -> Iterator[OutputFiles]:
        folders = list(output_folders(self._config))
        if self.is_whole_run:
            folders += [(DUMPS, folder) for folder in self.old_dump_folders if folder.is_relative_to(self._root)]
        for kind, folder in dict.fromkeys(folders):
            owner = Owner.read(kind, folder)
            yield OutputFiles(kind, folder, self._files_to_move(kind, folder, owner), owner)

    def _files_to_move(self, kind: Kind, folder: Path, owner: Owner | None) -> list[Path]:
        files = kind.files_in(folder)
        if self._config.val_only:
            if self.is_whole_run and folder in self.old_dump_folders:
                return files
            return [file for file in files if int(file.stem) == self._step]
        if not self._is_continued(kind, folder, owner):
            return files
        # TensorBoard hides the steps that are repeated, and replaces nothing.
        if self.goes_back and kind is DUMPS:
            return self._later_dumps(files)
        return []

    def _is_continued(self, kind: Kind, folder: Path, owner: Owner | None) -> bool:
        if owner is None:  # Format 1 marked no folders.
            return self._start.is_own and (kind is EVENTS or folder in self.old_dump_folders)
        # A copy of a run's folder has the run's id, but the files are still the original's.
        is_copy = owner.run_folder != self._root and (owner.run_folder / "run.json").exists()
        return owner.run_id == self._start.run_id and not is_copy


def output_folders(config: TrainerConfig) -> Iterator[tuple[Kind, Path]]:
    for folder in config.dump_folders.values():
        yield DUMPS, folder.resolve()
    if "tensorboard" in config.logger and not config.val_only:
        yield EVENTS, tensorboard_folder(config).resolve()


def _files_of_run(root: Path) -> list[Path]:
    """Empty if the folder holds no run."""
    steps = [folder for _, folder in _step_folders(root)]
    if not (steps or (root / "run.json").exists() or (root / "metrics.jsonl").exists()):
        return []
    backups = [path for path in root.glob("metrics.*.jsonl") if path.suffixes[0][1:].isdecimal()]
    named = [root / name for name in (*_OTHER_FILES, *RECORDS) if (root / name).exists()]
    return [*steps, *backups, *named]


def _step_folders(root: Path) -> list[tuple[int, Path]]:
    """The latest last, so that a move that is cut short leaves the run's best claim to be resumed."""
    folders = []
    for folder in root.glob("global_step_*"):
        step = step_named(folder.name)
        if step is not None:
            folders.append((step, folder))
    return sorted(folders)


def _dump_folders_of(run_folder: Path) -> dict[str, Path]:
    try:
        places = json.loads((run_folder / "run.json").read_bytes())["dumps"]
        return {split: (run_folder / place).resolve() for split, place in places.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
