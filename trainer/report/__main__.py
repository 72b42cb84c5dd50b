"""Rebuilds a run's report.html, or compares several runs."""

import argparse
import sys
from pathlib import Path

from configs.errors import LockstepError
from configs.user_text import printable
from trainer.report.build import REPORT_NAME, write_report
from trainer.report.samples import SampleReader


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's trainer.default_local_dir")
    parser.add_argument("--output", "-o", type=Path, help=f"default: RUN/{REPORT_NAME}, or ./comparison.html")
    arguments = parser.parse_args()
    folders = [run.expanduser() for run in arguments.runs]
    default_path = folders[0] / REPORT_NAME if len(folders) == 1 else Path("comparison.html")
    path = arguments.output or default_path
    if path.expanduser().is_dir():
        parser.error(f"{path} is a folder. Name a file.")
    try:
        write_report(folders, path.expanduser(), SampleReader())
    except (LockstepError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 1
    print(path.expanduser().absolute())
    return 0


if __name__ == "__main__":
    sys.exit(main())
