"""What is installed for the trainer and for an engine, and whether all nodes have the same."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence

from configs.errors import LockstepError
from rollout.engines.servers.interpreter import inherited_python_path
from trainer import __version__
from trainer.doctor.checks.nodes import grouped, nodes_of
from trainer.doctor.job import Finding, Job, Status

_CUDA_PACKAGES = ("triton", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
_TRAINERS_PACKAGES = ("torch", "transformers", "ray", "peft", *_CUDA_PACKAGES)
_ENGINES_PACKAGES = ("torch", *_CUDA_PACKAGES, "flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache")
# For another interpreter, which does not have Lockstep.
_LIST_VERSIONS = """
import importlib.metadata, sys
for name in sys.argv[1:]:
    for found in list(importlib.metadata.distributions(name=name))[:1]:
        print(name, found.version)
"""


def check_versions(job: Job) -> None:
    """The driver's come first, so that they are in the table even if the cluster does not answer."""
    own = _trainers_versions()
    job.report(Finding(Status.PASSED, "Versions", f"{own}; {platform.platform()}"))
    if job.site.options.address:
        with nodes_of(job.site.options) as nodes:
            for names, versions in grouped(nodes.call(_trainers_versions)):
                detail = "the same as the driver's" if versions == own else f"not the driver's: {versions}"
                job.report(Finding.judged(versions == own, f"Versions on {names}", detail))


def check_engine_versions(job: Job) -> None:
    engine = job.check.engine
    assert engine
    with nodes_of(job.site.options) as nodes:
        groups = grouped(nodes.call(_engines_versions, job.site.engine_python(engine), engine))
    for names, (is_there, versions) in groups:
        job.report(Finding.judged(is_there and len(groups) == 1, f"{job.check.subject} on {names}", versions))


def _trainers_versions() -> str:
    packages = _versions(sys.executable, _TRAINERS_PACKAGES)
    return ", ".join([f"lockstep-rl {__version__}", f"Python {platform.python_version()}", *packages])


def _engines_versions(python: str, engine: str) -> tuple[bool, str]:
    """Whether it is there, and its versions or else what is wrong."""
    try:
        packages = _versions(python, [engine, *_ENGINES_PACKAGES])
    except LockstepError as error:
        return False, str(error)
    if not any(package.startswith(f"{engine} ") for package in packages):
        return False, f"{engine} is not installed for {python}. Run `scripts/install_engine {engine}`."
    return True, ", ".join(packages)


def _versions(python: str, packages: Sequence[str]) -> list[str]:
    """Of those that are installed."""
    environment = {**os.environ, "PYTHONPATH": inherited_python_path(python)}
    try:
        done = subprocess.run(
            [python, "-c", _LIST_VERSIONS, *packages], env=environment, capture_output=True, text=True
        )
    except OSError as error:
        raise LockstepError(f"Cannot run {python}: {error.strerror}.") from None
    if done.returncode:
        raise LockstepError(f"{python} ended with code {done.returncode}.\n{done.stderr[-2000:]}")
    return done.stdout.splitlines()
