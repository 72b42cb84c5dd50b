"""The command's process: its log, its signals and its exit."""

import logging
import sys
from collections.abc import Sequence

from configs.errors import LockstepError
from trainer.command_log import log_to_stderr
from trainer.evaluate.arguments import parse_arguments
from trainer.run.entry import borrowing_the_process
from trainer.run.import_guard import collect_garbage_less_often
from trainer.run.stopping import Stop
from trainer.run.terminal import drop_unwritable_output

logger = logging.getLogger("lockstep")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    log_to_stderr()
    stop = Stop.of_a_command()
    try:
        with stop.listening(), borrowing_the_process():
            with stop.held_back():  # It imports torch and Ray, which takes seconds.
                from trainer.evaluate.command import evaluate

            evaluate(arguments, stop)
    except LockstepError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        logger.error("Stopped before the end.")
        return stop.exit_code
    return 0


if __name__ == "__main__":
    collect_garbage_less_often()
    exit_code = main()
    drop_unwritable_output()
    sys.exit(exit_code)
