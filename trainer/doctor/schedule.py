"""Runs checks side by side, each on devices of its own."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer.doctor.catalog import why_skipped
from trainer.doctor.job import Check, Finding, Job, Outcome, Status
from trainer.doctor.process import CheckProcess
from trainer.doctor.site import Site

logger = logging.getLogger("lockstep")

_POLL_SECONDS = 0.1


def folder_of(check: Check, scratch: Path) -> Path:
    return scratch / check.name.replace("/", "-")


def run_checks(checks: Sequence[Check], site: Site, scratch: Path) -> Iterator[Outcome]:
    """In the order in which they end. On a cluster one node's worth of devices is in use, so each check fits."""
    waiting = []
    for check in checks:
        if reason := why_skipped(check, site):
            yield Outcome(check, [Finding(Status.SKIPPED, check.subject, reason)])
        else:
            waiting.append(check)
    free = _device_names(site)
    running: dict[CheckProcess, list[str]] = {}
    try:
        while waiting or running:
            for check in list(waiting):
                count = site.devices.per_node if check.takes_all_devices else check.devices
                if count <= len(free):
                    taken, free = free[:count], free[count:]
                    waiting.remove(check)
                    logger.info("Checking %s.", check.name)
                    job = Job(check, site, folder_of(check, scratch))
                    running[CheckProcess(job, _visible_gpus(taken, site))] = taken
            time.sleep(_POLL_SECONDS)
            for process in list(running):
                if outcome := process.outcome():
                    free += running.pop(process)
                    yield outcome
    finally:
        for process in running:
            process.end()


def _device_names(site: Site) -> list[str]:
    count = site.devices.per_node
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and site.devices.type == "cuda" and not site.options.address:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def _visible_gpus(taken: list[str], site: Site) -> list[str] | None:
    """A cluster deals out its GPUs itself."""
    if site.options.address or not taken:
        return None
    return taken if site.devices.type == "cuda" else []
