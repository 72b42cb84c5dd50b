"""Turns a checkpoint into a Hugging Face folder, offline and on the CPU.

python -m trainer.export checkpoints/lockstep/run/global_step_10 my_model --precision bf16
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from configs.errors import LockstepError
from trainer.command_log import log_to_stderr

logger = logging.getLogger("lockstep")

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m trainer.export", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="a global_step_N folder, or a run's folder for its latest step")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--precision",
        "--dtype",
        choices=[*_DTYPES, *_DTYPES.values()],
        default="fp32",
        help="default: fp32, as trained",
    )
    parser.add_argument(
        "--role", choices=["actor", "critic"], default="actor", help="the critic becomes a token classifier"
    )
    parser.add_argument("--base-model", help="where the run's base model is now, if the checkpoint needs it")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that came with the model")
    arguments = parser.parse_args(argv)
    log_to_stderr()
    os.environ["HF_HUB_OFFLINE"] = "1"
    from trainer.checkpoints.exports.conversion import convert  # It imports torch, and reads that variable.

    dtype = _DTYPES.get(arguments.precision, arguments.precision)
    output = arguments.output.expanduser()
    try:
        step = convert(
            arguments.checkpoint.expanduser(),
            arguments.role,
            output,
            dtype,
            arguments.base_model,
            arguments.trust_remote_code,
        )
    except LockstepError as error:
        logger.error("%s", error)
        return 1
    logger.info("The %s of step %d is in %s, in %s.", arguments.role, step, output, dtype)
    return 0


if __name__ == "__main__":
    sys.exit(main())
