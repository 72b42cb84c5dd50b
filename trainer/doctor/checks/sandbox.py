"""The run's own start-up check of the code sandbox, on every node, since any may score."""

import asyncio
import shutil

from configs.errors import LockstepError
from configs.schema.reward import SandboxFusionConfig
from trainer.doctor.checks.nodes import grouped, nodes_of
from trainer.doctor.job import Finding, Job, Status
from workers.sandbox.choose import open_sandbox, require_sandbox


def check_sandbox(job: Job) -> None:
    with nodes_of(job.site.options) as nodes:
        for names, (status, detail) in grouped(nodes.call(_try_sandbox, job.site.options.sandbox_url)):
            job.report(Finding(status, f"{job.check.subject} on {names}", detail))


def _try_sandbox(url: str | None) -> tuple[Status, str]:
    if url is None and not shutil.which("bwrap"):
        return Status.SKIPPED, "bubblewrap is not installed; only code rewards and the Python tool need it"
    try:
        asyncio.run(require_sandbox(open_sandbox(SandboxFusionConfig(url=url))))
    except LockstepError as error:
        return Status.FAILED, str(error)
    return Status.PASSED, f"{'bubblewrap' if url is None else 'the service'} ran a program"
