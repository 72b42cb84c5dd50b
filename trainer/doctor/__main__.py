"""Runs the checks that were asked for, and prints the report."""

import contextlib
import dataclasses
import logging
import shutil
import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

from configs.secrets import secret_values, watch
from trainer.command_log import log_to_stderr
from trainer.doctor.arguments import parse_arguments
from trainer.doctor.catalog import CHECKS, DEVICES, VERSIONS
from trainer.doctor.job import Check, Outcome
from trainer.doctor.schedule import folder_of, run_checks
from trainer.doctor.site import Devices, Site
from trainer.doctor.table import render
from trainer.run.stopping import Stop

logger = logging.getLogger("lockstep")


def main(argv: Sequence[str] | None = None) -> int:
    options, checks = parse_arguments(argv)
    watch(secret_values([options.ray_init, options.sandbox_url]))
    log_to_stderr()
    stop = Stop.of_a_command()
    outcomes = []
    with stop.listening(), tempfile.TemporaryDirectory(prefix="lockstep-doctor-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        site = Site(options, (options.storage or Path.cwd()) / f".{scratch.name}")
        try:
            with contextlib.closing(_examine(checks, site, scratch)) as ended:
                for outcome in ended:
                    outcomes.append(outcome)
        except KeyboardInterrupt:
            logger.error("Stopped before the end. The table has the checks that had ended.")
        outcomes.sort(key=lambda outcome: CHECKS.index(outcome.check))
        print(render(outcomes), flush=True)
    shutil.rmtree(site.shared_folder, ignore_errors=True)
    if stop.signal:
        return stop.exit_code
    return int(any(outcome.has_fault for outcome in outcomes))


def _examine(checks: Sequence[Check], site: Site, scratch: Path) -> Generator[Outcome, None, None]:
    yield from run_checks([VERSIONS, DEVICES], site, scratch)
    devices = Devices.load(folder_of(DEVICES, scratch))
    yield from run_checks(checks, dataclasses.replace(site, devices=devices), scratch)


if __name__ == "__main__":
    sys.exit(main())
