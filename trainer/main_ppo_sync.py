"""Lockstep: synchronous PPO and GRPO for language models.

python -m trainer.main_ppo_sync actor_rollout_ref.model.path=MODEL data.train_files=FILE [key=value ...]
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from omegaconf import OmegaConf

from configs.build import build_config
from configs.checks import check_config
from configs.compose import DEFAULT_NAME, compose_tree, to_plain
from configs.errors import LockstepError
from configs.generate import DEFAULTS_FILE

logger = logging.getLogger("lockstep")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    _log_to_stderr()
    try:
        tree = compose_tree(arguments.overrides, arguments.config_path, arguments.config_name)
        config = build_config(to_plain(tree, resolve=True))
        if arguments.cfg:
            print(OmegaConf.to_yaml(tree, resolve=arguments.resolve), end="")
            return 0
        check_config(config)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from trainer.launch import run  # Importing torch and Ray takes seconds. A bad key should not wait for that.

        run(config)
    except LockstepError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        logger.error("Interrupted.")
        return 130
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
    return parser.parse_intermixed_args(argv)


class _LevelPrefix(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return prefix + super().format(record)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LevelPrefix())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main())
