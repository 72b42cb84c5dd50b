"""A training command: its arguments, and all that belongs to its process."""

import argparse
import contextlib
import functools
import gc
import logging
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Command:
    module: str
    description: str
    implied: Sequence[str] = ()  # Overrides that come before the user's.

    def run_as_program(self) -> None:
        collect_garbage_less_often()
        exit_code = self.main()
        gc.freeze()  # Spares the interpreter's exit a collection of all that was imported.
        drop_unwritable_output()
        last_resort = threading.Timer(_EXIT_SECONDS, _exit_in_any_case, [exit_code])
        last_resort.daemon = True
        last_resort.start()
        sys.exit(exit_code)

    def main(self, argv: Sequence[str] | None = None) -> int:
        arguments = self.parse_arguments(argv)
        base = ConfigFile(arguments.config_path, arguments.config_name)
        train = functools.partial(trainer.train, base=base)
        log_to_stderr()
        mask_own_output()
        stop = Stop.of_a_command()
        try:
            self._refuse_torchrun()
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

    def parse_arguments(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        parser = argparse.ArgumentParser(
            prog=f"python -m {self.module}",
            description=self.description,
            epilog=DEFAULTS_FILE.read_text().partition("\n")[2],
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides of the keys below")
        parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of your own YAML files")
        parser.add_argument("--config-name", "-cn", default=DEFAULT_NAME, help="a YAML file there, or recipes/NAME")
        parser.add_argument("--multirun", "-m", action="store_true", help="a run for each value: trainer.seed=1,2,3")
        parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and stop")
        parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...} references")
        parser.add_argument("--version", action="version", version=f"lockstep-rl {trainer.__version__}")
        arguments = parser.parse_intermixed_args(argv)
        arguments.overrides = [*self.implied, *arguments.overrides]
        return arguments

    def _refuse_torchrun(self) -> None:
        """verl's SFT scripts use it. Each of its processes would start a whole run."""
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise LockstepError(
                f"Lockstep starts its own processes. Run `python -m {self.module}` once, without torchrun, and give "
                "the devices in trainer.nnodes and trainer.n_gpus_per_node."
            )


def _print_config(overrides: Sequence[str], base: ConfigFile, resolve: bool) -> None:
    composition = composition_from(overrides, base)
    composition.config()
    print(OmegaConf.to_yaml(composition.tree, resolve=resolve), end="")


def _exit_in_any_case(code: int) -> None:
    """wandb waits at exit for its own process, without a limit."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(code)
