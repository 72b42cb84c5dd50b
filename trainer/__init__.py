"""Lockstep's driver. `train` is the Python entry point, and the command calls it too."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import TYPE_CHECKING, Any

from trainer.run.import_guard import protect_our_packages
from trainer.run.result import Result

protect_our_packages()

from configs.errors import LockstepError  # noqa: E402  # Only now is `configs` sure to be ours.

if TYPE_CHECKING:
    from configs.user_code.rewards import RewardArgument

__version__ = "0.1.0"
__all__ = ["LockstepError", "Result", "train", "warm_workers"]


def train(
    settings: Sequence[str] | Mapping[str, Any] | str | PathLike[str] = (),
    *,
    base: str | PathLike[str] | None = None,
    reward: "RewardArgument | None" = None,
    tools: Sequence[Any] = (),
    environment: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    agents: Mapping[str, Any] | None = None,
    formats: Mapping[str, Any] | None = None,
    estimator: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
) -> Result:
    """Trains, as `python -m trainer.main_ppo_sync` does.

    `settings` is a list of the command's overrides, a mapping of keys to values, or a YAML file. `base` is a YAML file
    or a recipe that they are laid over. The other arguments are your own code, in place of the files that keys name.

    A mistake raises `LockstepError`. An interrupt saves the last completed step, and then raises `KeyboardInterrupt`.
    """
    from trainer.run import entry  # Every worker imports this package, and needs none of that.

    code = {"reward": reward, "tools": tools, "environment": environment, "agents": agents, "formats": formats}
    return entry.train(settings, base, {**code, "estimator": estimator, "loss": loss})


def warm_workers() -> AbstractContextManager[None]:
    """Within this block, calls of `train` share one Ray and its device processes, and so start sooner."""
    from trainer.run import entry

    return entry.warm_workers()
