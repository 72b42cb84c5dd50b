"""Runs the checks that were asked for, and prints the report."""

import contextlib
import dataclasses
import logging
import shutil
import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

from configs.schema import Config
from configs.secrets import secret_values
from trainer.doctor.arguments import parse_arguments
from trainer.doctor.catalog import CHECKS, DEVICES, VERSIONS
from trainer.doctor.job import Check, Outcome
from trainer.doctor.schedule import folder_of, run_checks
from trainer.doctor.site import Devices, Options, Site
from trainer.doctor.table import render
from trainer.stopping import Stop
from trainer.terminal import log_to_stderr

logger = logging.getLogger("lockstep")


def main(argv: Sequence[str] | None = None) -> int:
    options, checks = parse_arguments(argv)
    secrets = _secrets(options)
    log_to_stderr(secrets)
    stop = Stop()
    stop.listen()
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="lockstep-doctor-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        site = Site(options, (options.storage or Path.cwd()) / f".{scratch.name}")
        try:
            with contextlib.closing(_examine(checks, site, scratch)) as ended:
                for outcome in ended:
                    outcomes.append(outcome)
        except KeyboardInterrupt:
            logger.error("Stopped before the end. The table has the checks that had ended.")
        outcomes.sort(key=lambda outcome: CHECKS.index(outcome.check))
        print(render(outcomes, secrets), flush=True)
    shutil.rmtree(site.shared_folder, ignore_errors=True)
    if stop.signal:
        return stop.exit_code
    return int(any(outcome.has_fault for outcome in outcomes))


def _examine(checks: Sequence[Check], site: Site, scratch: Path) -> Generator[Outcome, None, None]:
    yield from run_checks([VERSIONS, DEVICES], site, scratch)
    devices = Devices.load(folder_of(DEVICES, scratch))
    yield from run_checks(checks, dataclasses.replace(site, devices=devices), scratch)


def _secrets(options: Options) -> list[str]:
    """Those of the environment, and any in the two addresses."""
    config = Config()
    ray_kwargs = dataclasses.replace(config.ray_kwargs, ray_init={**options.ray_init, "url": options.sandbox_url})
    return secret_values(dataclasses.replace(config, ray_kwargs=ray_kwargs))


if __name__ == "__main__":
    sys.exit(main())
