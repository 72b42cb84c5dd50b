"""Runs a check in a process of its own, so that a crash or a hang ends only that check."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from trainer.doctor.job import Finding, Job, Outcome, Status
from workers.cluster.installation import with_our_checkout
from workers.cluster.processes.descendants import end_group_with_this_process

_SHOWN_LINES = 40


class CheckProcess:
    """`gpus` are the only ones that it sees. None leaves them as they are."""

    def __init__(self, job: Job, gpus: Sequence[str] | None) -> None:
        self._job = job
        job.folder.mkdir()
        with job.log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "trainer.doctor.child"],
                cwd=job.folder,
                env=_environment(gpus),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._watcher = end_group_with_this_process(self._process.pid)
        self._deadline = time.monotonic() + job.site.options.timeout
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(job, pipe)

    def outcome(self) -> Outcome | None:
        """None while it runs."""
        code = self._process.poll()
        if code is None and time.monotonic() < self._deadline:
            return None
        self.end()
        job = self._job
        findings = job.reported()
        if code is None:
            detail = f"no end after {job.site.options.timeout:g} s (--timeout)"
            findings.append(Finding(Status.FAILED, job.check.subject, detail))
        elif code:
            findings.append(Finding(Status.FAILED, job.check.subject, f"its process ended with code {code}"))
        output = job.log.read_text(errors="replace").strip().splitlines()
        return Outcome(job.check, findings, "\n".join(output[-_SHOWN_LINES:]))

    def end(self) -> None:
        """It waits only for the watcher: a process that is stuck in a driver or on a mount may never die."""
        assert self._watcher.stdin
        self._watcher.stdin.close()
        self._watcher.wait()


def _environment(gpus: Sequence[str] | None) -> dict[str, str]:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_WAIT_POLICY": "PASSIVE", "PYTHONUNBUFFERED": "1"}
    # A check works in a folder of its own, where a checkout that is not installed would not be found.
    paths = [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment["PYTHONPATH"] = with_our_checkout(os.pathsep.join(map(str, paths)))
    if gpus is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment
