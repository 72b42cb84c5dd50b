"""What a checkpoint needs of its folder."""

import time
from collections.abc import Sequence
from pathlib import Path

import ray

from trainer.doctor.checks.nodes import grouped, nodes_of
from trainer.doctor.job import Finding, Job, Status
from trainer.preflight.cluster import check_folder_renames

_DRIVER = "driver"
_PROPAGATION_SECONDS = 10.0  # A network file system may take a moment to show a new file.


def check_rename(job: Job) -> None:
    storage = job.site.shared_folder.parent
    check_folder_renames(storage)
    job.report(Finding(Status.PASSED, job.check.subject, f"works in {storage}"))


def check_shared(job: Job) -> None:
    """As in a save and a resume: every node writes in a folder, the driver renames it, and every node reads it all."""
    staged = job.shared_folder / "staged"
    saved = job.shared_folder / "saved"
    staged.mkdir(parents=True)
    (staged / _DRIVER).write_text(_DRIVER)
    with nodes_of(job.site.options) as nodes:
        problems = nodes.call(_write_beside_driver, staged)
        _report("Writing beside the driver", problems, job)
        if any(problems.values()):
            return
        staged.rename(saved)
        names = [_DRIVER, *nodes.call(_node_id).values()]
        _report("Reading every file after a rename", nodes.call(_read, saved, names), job)


def _report(subject: str, problems: dict[str, str | None], job: Job) -> None:
    for names, problem in grouped(problems):
        detail = f"on {names}: {problem or 'works'}, in {job.site.shared_folder.parent}"
        job.report(Finding.judged(problem is None, subject, detail))


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _write_beside_driver(folder: Path) -> str | None:
    """What went wrong, if anything."""
    if problem := _read(folder, [_DRIVER]):
        return problem
    try:
        (folder / _node_id()).write_text(_node_id())
    except OSError as error:
        return f"cannot write ({error.strerror})"
    return None


def _read(folder: Path, names: Sequence[str]) -> str | None:
    """What went wrong, if anything. Each file holds its own name."""
    deadline = time.monotonic() + _PROPAGATION_SECONDS
    while True:
        try:
            if all((folder / name).read_text() == name for name in names):
                return None
            problem = "a file differs from what another machine wrote"
        except OSError as error:
            problem = f"cannot read what another machine wrote ({error.strerror})"
        if time.monotonic() > deadline:
            return problem
        time.sleep(0.2)
