"""Lockstep: synchronous PPO and GRPO for language models.

python -m trainer.main_ppo_sync actor_rollout_ref.model.path=MODEL data.train_files=FILE [key=value ...]
"""

import argparse
import contextlib
import gc
import logging
import os
import sys
import threading
from collections.abc import Sequence

import psutil
from omegaconf import OmegaConf

from configs.build import build_config
from configs.checks import check_config
from configs.compose import DEFAULT_NAME, compose_tree, to_plain
from configs.errors import Findings, LockstepError
from configs.generate import DEFAULTS_FILE
from configs.secrets import secret_values
from configs.user_code import UserCode
from trainer import __version__
from trainer.prepare import prepare_if_missing
from trainer.run.import_guard import collect_garbage_less_often
from trainer.run.stopping import Stop
from trainer.run.terminal import drop_unwritable_output, log_to_stderr, mask_own_output

logger = logging.getLogger("lockstep")

_EXIT_SECONDS = 10.0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    log_to_stderr()
    stop = Stop()
    try:
        tree = compose_tree(arguments.overrides, arguments.config_path, arguments.config_name)
        config = build_config(to_plain(tree, resolve=True))
        if arguments.cfg:
            print(OmegaConf.to_yaml(tree, resolve=arguments.resolve), end="")
            return 0
        log_to_stderr(secret_values(config))
        mask_own_output()
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        (findings := Findings()).attempt(check_config, config)
        # Importing torch and Ray takes seconds. A bad key should not wait for that.
        if config.trainer.dry_run:
            prepare_if_missing(config.data, is_dry_run=True)
            from trainer.preflight.dry_run import dry_run

            with UserCode.given().in_use() as code:
                dry_run(config, code, findings)
            return 0
        findings.raise_any()
        prepare_if_missing(config.data, is_dry_run=False)
        stop.listen()
        from trainer.run.launch import run

        run(config, UserCode.given(), stop)
    except LockstepError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        logger.error("Stopped before the end.")
        return stop.exit_code
    return 0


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
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...} references")
    parser.add_argument("--version", action="version", version=f"lockstep-rl {__version__}")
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
