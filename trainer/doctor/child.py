"""The process of one check. Its job comes on the standard input."""

import os
import pickle
import pkgutil
import sys
import traceback

from configs.errors import LockstepError, summarize
from trainer.command_log import log_to_stderr
from trainer.doctor.job import Finding, Job, Status
from trainer.run.import_guard import collect_garbage_less_often


def run_job(job: Job) -> None:
    try:
        pkgutil.resolve_name(f"trainer.doctor.checks.{job.check.function}")(job)
    except LockstepError as error:
        job.report(Finding(Status.FAILED, job.check.subject, str(error)))
    except Exception as error:
        traceback.print_exc()
        job.report(Finding(Status.FAILED, job.check.subject, summarize(error)))


if __name__ == "__main__":
    collect_garbage_less_often()
    log_to_stderr()
    run_job(pickle.load(sys.stdin.buffer))
    os._exit(0)  # A library's exit handler must not hold up a check that has ended.
