"""Makes a recipe's data, as train.jsonl and test.jsonl."""

import argparse
import logging
import sys
import typing
from pathlib import Path

from configs.errors import LockstepError
from configs.schema.data import PreparedData
from trainer.command_log import log_to_stderr
from trainer.prepare import default_folder, prepare


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.prepare", description=__doc__)
    parser.add_argument("name", choices=typing.get_args(PreparedData))
    parser.add_argument("folder", nargs="?", type=Path, help="default: data/NAME, where the recipes look")
    for split in ("train", "test"):
        parser.add_argument(
            f"--{split}", metavar="FILE", help="gsm8k, math and geometry3k: a local file in the Hub's place"
        )
    arguments = parser.parse_args()
    given = {"train": arguments.train, "test": arguments.test}
    sources = {split: file for split, file in given.items() if file}
    if sources and arguments.name not in ("gsm8k", "math", "geometry3k"):
        parser.error(f"{arguments.name} is generated, and reads no files.")
    if len(sources) == 1:
        parser.error("Give both --train and --test, or neither.")
    log_to_stderr()
    folder = arguments.folder or default_folder(arguments.name)
    try:
        prepare(arguments.name, folder.expanduser(), **sources)
    except LockstepError as error:
        logging.getLogger("lockstep").error("%s", error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
