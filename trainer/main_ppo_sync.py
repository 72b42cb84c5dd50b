"""Lockstep: synchronous PPO and GRPO for language models.

python -m trainer.main_ppo_sync actor_rollout_ref.model.path=MODEL data.train_files=FILE [key=value ...]
"""

import argparse
import contextlib
import functools
import gc
import logging
import os
import sys
import threading
from collections.abc import Sequence

import psutil
from omegaconf import OmegaConf

import trainer
from configs.compose import DEFAULT_NAME
from configs.errors import LockstepError
from configs.generate import DEFAULTS_FILE
from configs.settings import ConfigFile, composition_from
from trainer.command_log import log_to_stderr
from trainer.run.import_guard import collect_garbage_less_often
from trainer.run.multirun import multirun
from trainer.run.stopping import Stop
from trainer.run.terminal import drop_unwritable_output, mask_own_output

logger = logging.getLogger("lockstep")

_EXIT_SECONDS = 10.0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    base = ConfigFile(arguments.config_path, arguments.config_name)
    train = functools.partial(trainer.train, base=base)
    log_to_stderr()
    mask_own_output()
    stop = Stop.of_a_command()
    try:
        with stop.listening():
            if arguments.cfg:
                _print_config(arguments.overrides, base, arguments.resolve)
            elif arguments.multirun:
                multirun(arguments.overrides, base, train, stop)
            else:
                train(arguments.overrides)
    except LockstepError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        logger.error("Stopped before the end.")
        return stop.exit_code
    return 0


def _print_config(overrides: Sequence[str], base: ConfigFile, resolve: bool) -> None:
    composition = composition_from(overrides, base)
    composition.config()
    print(OmegaConf.to_yaml(composition.tree, resolve=resolve), end="")


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m trainer.main_ppo_sync",
        description=__doc__,
        epilog=DEFAULTS_FILE.read_text().partition("\n")[2],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides of the keys below")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of your own YAML files")
    parser.add_argument("--config-name", "-cn", default=DEFAULT_NAME, help="a YAML file there, or recipes/NAME")
    parser.add_argument("--multirun", "-m", action="store_true", help="a run for each value, as in trainer.seed=1,2,3")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...} references")
    parser.add_argument("--version", action="version", version=f"lockstep-rl {trainer.__version__}")
    return parser.parse_intermixed_args(argv)


def _exit_in_any_case(code: int) -> None:
    """wandb waits at exit for its own process, without a limit."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(code)


if __name__ == "__main__":
    collect_garbage_less_often()
    exit_code = main()
    gc.freeze()  # Spares the interpreter's exit a collection of all that was imported.
    drop_unwritable_output()
    last_resort = threading.Timer(_EXIT_SECONDS, _exit_in_any_case, [exit_code])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(exit_code)
