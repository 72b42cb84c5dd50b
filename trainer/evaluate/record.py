"""One target's evaluation on the disk: its numbered folder, its `evaluation.json` and its reports."""

import contextlib
import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from configs.components import Component, components_of
from configs.errors import LockstepError
from configs.schema import Config
from configs.secrets import shareable_settings
from trainer.evaluate.comparing import Side, compare
from trainer.evaluate.results import Result
from trainer.evaluate.settings import DUMP_FOLDER
from trainer.evaluate.targets import Dumps, Target
from trainer.report.build import REPORT_NAME, write_report
from trainer.report.samples import SampleReader
from trainer.tracking.evaluations import EVALUATIONS, Comparison, EvaluatedStep, Evaluation
from trainer.tracking.metrics_file import MetricsFile

logger = logging.getLogger("lockstep")


class Record:
    """`config` is None for dumps that are only read. Each step is on the disk as soon as it has been added."""

    def __init__(self, target: Target, config: Config | None, output: Path | None, sizes: Sequence[int]) -> None:
        self.target = target
        self._sizes = sizes
        self._settings = shareable_settings(config) if config else target.settings
        self._results: dict[int, Result] = {}
        self.folder = _new_folder(output.expanduser() if output else Path(target.run or "", EVALUATIONS))
        self.evaluation = Evaluation(
            number=int(self.folder.name),
            target=target.name,
            created=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            data=_data_of(target, config),
            description=_description(target, config),
            steps=[],
            comparisons=[],
        )

    def add_new_dump(self, step: int) -> None:
        self._add(step, self.folder / DUMP_FOLDER / f"{step}.jsonl")

    def add_saved_dumps(self, dumps: Dumps) -> None:
        for step in sorted(dumps.steps):
            self._add(step, dumps.files[step])
        MetricsFile(self.folder, dict(self._settings or {}), 0, append_only=True)

    def side(self, step: int) -> Side:
        target = self.target
        is_one_thing = target.name == str(self._results[step].dump) or (target.settings is None and not step)
        return Side(target.name if is_one_thing else f"{target.name} step {step}", self._results[step], self._settings)

    def add_comparison(self, before: Side, after: Side) -> Comparison:
        earlier = self.evaluation.comparisons
        comparison = compare(before, after, self.folder / f"changes_{len(earlier) + 1}.jsonl")
        self._update(dataclasses.replace(self.evaluation, comparisons=[*earlier, comparison]))
        return comparison

    def close(self) -> None:
        """Brings the reports up to date."""
        if not self._results:
            _remove_if_empty(self.folder)
            return
        run = self.target.run
        folders = [self.folder, run] if run and self.folder.parent == run / EVALUATIONS else [self.folder]
        for folder in folders:
            try:
                write_report([folder], folder / REPORT_NAME, SampleReader())
            except LockstepError as error:  # The figures are safe, and an error that ends the command must show.
                logger.warning("%s is not up to date. %s", folder / REPORT_NAME, error)
        logger.info("The evaluation of %s is in %s. Open %s.", self.target.name, self.folder, folders[-1] / REPORT_NAME)

    def _add(self, step: int, dump: Path) -> None:
        result = Result.read(dump, self._sizes)
        self._results[step] = result
        evaluated = EvaluatedStep(step, os.path.relpath(dump.resolve(), self.folder), result.figures)
        self._update(dataclasses.replace(self.evaluation, steps=[*self.evaluation.steps, evaluated]))

    def _update(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        evaluation.write(self.folder)


def _new_folder(parent: Path) -> Path:
    """Making it claims the number, also against another evaluation that starts at the same time."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        number = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0)
        while True:
            number += 1
            with contextlib.suppress(FileExistsError):
                (parent / str(number)).mkdir()
                return parent.resolve() / str(number)
    except OSError as error:
        raise LockstepError(f"Cannot make a folder in {parent}: {error.strerror}. Give --output.") from None


def _remove_if_empty(folder: Path) -> None:
    """A dump or a server's log stays, since an error may point to it."""
    if all(path.is_dir() or path.name in ("run.json", REPORT_NAME) for path in folder.rglob("*")):
        with contextlib.suppress(OSError):
            shutil.rmtree(folder)
            folder.parent.rmdir()


def _data_of(target: Target, config: Config | None) -> list[str]:
    if config is None or isinstance(target, Dumps):
        return []
    if config.data.holds_out:
        return [f"held out of {file}" for file in config.data.train_files]
    return list(map(str, config.data.val_files))


def _name_of(component: Component) -> str:
    function = component.config.function
    return f"{function.path}:{function.name}" if component.is_function else component.title


def _description(target: Target, config: Config | None) -> str:
    if config is None:
        return "saved dumps"
    if isinstance(target, Dumps):
        return f"saved dumps, scored again by {' and '.join(map(_name_of, components_of(config.reward)))}"
    rollout = config.actor_rollout_ref.rollout
    sampling = rollout.val_kwargs
    parts = [f"{sampling.n} response(s) per prompt of up to {rollout.response_length} tokens"]
    if sampling.sampling_temperature == 0:
        return f"{parts[0]}, greedy"
    parts.append(f"temperature {sampling.temperature:g}")
    if sampling.top_p < 1:
        parts.append(f"top-p {sampling.top_p:g}")
    if sampling.top_k > 0:
        parts.append(f"top-k {sampling.top_k}")
    return ", ".join(parts)
