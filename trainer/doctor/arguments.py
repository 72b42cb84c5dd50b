"""The command line."""

import argparse
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from configs.errors import LockstepError
from trainer.doctor.catalog import CHECKS, choose
from trainer.doctor.job import Check
from trainer.doctor.site import ENGINES, Options

_DESCRIPTION = """Checks that this machine, or a Ray cluster, can train, and prints a table for a bug report.
It trains a small random model, and downloads nothing. The exit code is 1 if a check fails or a fast part falls back."""


def parse_arguments(argv: Sequence[str] | None) -> tuple[Options, list[Check]]:
    parser = _parser()
    given = parser.parse_intermixed_args(argv)
    if given.list:
        print("\n".join(f"{check.name:21}{check.subject}" for check in CHECKS))
        parser.exit()
    if given.devices is not None and given.devices < 1:
        parser.error("--devices must be at least 1.")
    if not 0 < given.timeout < math.inf:
        parser.error("--timeout must be a number of seconds above 0.")
    storage = given.storage.expanduser().absolute() if given.storage else None
    if storage and not storage.is_dir():
        parser.error(f"--storage: {storage} is not a folder. Make it first.")
    try:
        checks = choose(given.checks, given.skip)
    except LockstepError as error:
        parser.error(str(error))
    pythons = {engine: getattr(given, f"{engine}_python") for engine in ENGINES}
    address = None if given.address == "local" else given.address
    return Options(given.device, given.devices, pythons, address, storage, given.sandbox_url, given.timeout), checks


def _interpreter(text: str) -> str:
    """Absolute, since each check works in a folder of its own. Resolving its links would leave its environment."""
    if not text:
        return text
    return str(Path(shutil.which(text) or text).expanduser().absolute())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m trainer.doctor", description=_DESCRIPTION)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help="run only these: a name, or one side of its slash; default: all")
    add("--skip", action="append", default=[], metavar="CHECK", help="leave these out; may be repeated")
    add("--list", action="store_true", help="print the checks' names and stop")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto: cuda if there is a GPU")
    add("--devices", type=int, help="how many to use on each node; default: all GPUs, or two CPU processes")
    for engine in ENGINES:
        add(f"--{engine}-python", type=_interpreter, metavar="PATH", help=f"the interpreter of {engine}'s environment")
    add("--address", help="check this running Ray cluster, such as auto or HOST:6379; default: this machine")
    add("--storage", type=Path, metavar="FOLDER", help="where checkpoints will go; default: the working folder")
    add("--sandbox-url", metavar="URL", help="check this Sandbox Fusion service; default: the local sandbox")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="the limit on each check; default: 900")
    return parser
