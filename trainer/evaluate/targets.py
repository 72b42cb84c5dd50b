"""What the command's names stand for: weights to generate with, or dumps to read."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from trainer.checkpoints.folders.foreign import refuse_if_verls, refuse_verls_run_folder
from trainer.checkpoints.manifest import MANIFEST, Manifest, saved_steps, step_folder
from trainer.evaluate.results import step_of
from trainer.report.picking import steps_in
from trainer.tracking.evaluations import EVALUATIONS, SUMMARY, Evaluation
from trainer.tracking.metrics_file import read_description
from trainer.tracking.owners import DUMPS, Owner

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Weights:
    """A model as it is named, or steps of a run. Step 0 is the base model."""

    name: str
    run: Path | None = None
    checkpoints: Mapping[int, Path] = field(default_factory=dict)
    steps: Sequence[int] = (0,)  # In the order in which they were asked for.
    settings: Mapping[str, Any] | None = None  # The run's.


@dataclass(frozen=True)
class Dumps:
    name: str
    run: Path | None  # The one that they are of, if that is known.
    files: Mapping[int, Path]
    steps: Sequence[int]
    settings: Mapping[str, Any] | None  # Those that they were made with, likewise.


Target = Weights | Dumps


def targets_of(names: Sequence[str], steps: Sequence[str] | None) -> list[Target]:
    """Steps of one run become one target, so that they share an engine."""
    wanted = steps or _default_steps(names)
    targets: list[Target] = []
    for name in names:
        try:
            _add(_target(name, wanted), targets)
        except OSError as error:
            raise LockstepError(f"Cannot read {name}: {error.strerror}.") from None
    if steps and not any(map(_offers_steps, map(_path_of, names))):
        raise LockstepError("--steps picks among the steps of a run or of a folder of dumps, but none was named.")
    return targets


def _default_steps(names: Sequence[str]) -> list[str]:
    if len(names) > 1:
        return ["last"]
    return ["all"] if os.path.exists(_path_of(names[0]) / SUMMARY) else ["first", "last"]  # noqa: PTH110


def _path_of(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  # It never raises.


def _offers_steps(path: Path) -> bool:
    return (path / "run.json").exists() or bool(saved_steps(path) or steps_in(path))


def _target(name: str, wanted: Sequence[str]) -> Target:
    path = _path_of(name)
    name = str(Path(name))
    if path.is_file():
        step = step_of(path)
        return _dumps(name, path.parent, {step: path}, ["last"])
    if (path / SUMMARY).exists():
        return _dumps(name, path, {each.step: path / each.dump for each in Evaluation.read(path).steps}, wanted)
    refuse_if_verls(path, "evaluate its export as a model")
    if (path / MANIFEST).exists():
        return _one_step(name, path)
    refuse_verls_run_folder(path)
    if (path / "run.json").exists() or saved_steps(path):
        return _run(name, path, wanted)
    if steps_in(path):
        return _dumps(name, path, {step: path / f"{step}.jsonl" for step in steps_in(path)}, wanted)
    is_on_the_hub = _HUB_ID.fullmatch(name) and not Path(path.parts[0]).exists() and path.suffix != ".jsonl"
    if (path / "config.json").exists() or is_on_the_hub:
        return Weights(name)
    found = "holds no run.json, checkpoint, config.json or dump" if path.exists() else "does not exist"
    raise LockstepError(f"{name} {found}. Give a run's folder, one of its steps, a Hugging Face model, or dumps.")


def _one_step(name: str, folder: Path) -> Weights:
    saved = Manifest.read(folder)
    step = saved.progress.step
    parent = folder.resolve().parent
    if folder.resolve() == step_folder(parent, step) and (parent / "run.json").exists():
        return Weights(os.path.normpath(Path(name, "..")), parent, {step: folder}, [step], saved.settings)
    return Weights(name, None, {step: folder}, [step], saved.settings)  # It was copied out of its run.


def _run(name: str, folder: Path, wanted: Sequence[str]) -> Weights:
    # A keep limit may have left only a step's critic.
    saved = [step for step in saved_steps(folder) if (step_folder(folder, step) / "actor/model").is_dir()]
    if not saved and not all(word.isdecimal() for word in wanted):
        raise LockstepError(f"{name} has no saved step with the actor's weights. For its base model, give --steps 0.")
    steps = _chosen(name, [0, *saved], wanted)
    checkpoints = {step: step_folder(folder, step) for step in steps if step}
    settings = Manifest.read(checkpoints[max(steps)]).settings if checkpoints else read_description(folder)["config"]
    return Weights(name, folder.resolve() if (folder / "run.json").exists() else None, checkpoints, steps, settings)


def _dumps(name: str, folder: Path, files: Mapping[int, Path], wanted: Sequence[str]) -> Dumps:
    origin = _origin_of(folder.resolve())
    settings = read_description(origin)["config"] if origin else None
    run = origin
    if origin and (origin / SUMMARY).exists():
        is_in_a_run = origin.parent.name == EVALUATIONS and (origin.parent.parent / "run.json").exists()
        run = origin.parent.parent if is_in_a_run else None
    return Dumps(name, run, files, _chosen(name, files, wanted), settings)


def _origin_of(folder: Path) -> Path | None:
    """The run or the evaluation that wrote a folder's dumps."""
    owner = Owner.read(DUMPS, folder)
    candidates = [owner.run_folder] if owner else [folder, folder.parent]
    return next((each for each in candidates if (each / "run.json").exists()), None)


def _chosen(name: str, available: Collection[int], wanted: Sequence[str]) -> list[int]:
    by_word = {"all": sorted(available), "first": [min(available)], "last": [max(available)]}
    steps: list[int] = []
    for word in wanted:
        steps += by_word[word] if word in by_word else [int(word)]
    for step in steps:
        if step not in available:
            raise LockstepError(f"{name} has no step {step}. It has {', '.join(map(str, sorted(available)))}.")
    return list(dict.fromkeys(steps))


def _add(new: Target, targets: list[Target]) -> None:
    for place, old in enumerate(targets):
        if isinstance(old, Weights) and isinstance(new, Weights) and new.run and old.run == new.run:
            steps = list(dict.fromkeys([*old.steps, *new.steps]))
            targets[place] = dataclasses.replace(old, checkpoints={**old.checkpoints, **new.checkpoints}, steps=steps)
            return
    targets.append(new)
