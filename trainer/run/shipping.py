"""Takes a run's user code to the processes that run it."""

import contextlib

from configs.components import reward_locations
from configs.errors import LockstepError
from configs.schema import Config
from configs.user_code import UserCode, given
from workers.cluster.devices.device import Device
from workers.cluster.runtime import is_private, scratch_folder


def install_code(device: Device, code: UserCode) -> None:
    """A device that outlives a run drops that run's code here."""
    code.settle_in(scratch_folder)


def pack_files(config: Config, code: UserCode) -> None:
    """Adds the files that a cluster's nodes may lack. A private Ray's workers see what the driver sees."""
    if is_private(config.ray_kwargs.ray_init):
        return
    rollout = config.actor_rollout_ref.rollout
    functions = reward_locations(config)
    for location in functions:
        if location.startswith("pkg://"):  # Only an import shows whether it is in the working folder.
            with contextlib.suppress(LockstepError):
                code.import_module(location, "")
    for loss in config.actor_rollout_ref.actor.users_losses:
        if not loss.startswith(given.SCHEME):
            functions.append(loss.rpartition(":")[0])
    tools_yaml = rollout.multi_turn.tool_config_path
    named = [
        *functions,
        tools_yaml,
        *rollout.multi_turn.function_tool_path,
        rollout.agent.agent_loop_config_path,
        _file_of(rollout.environment.factory),
        config.data.custom_cls.path,
    ]
    # An agent may read the tools' YAML for itself.
    code.files = code.files.packed(beside=_files_among(named), others=_files_among([tools_yaml]))


def _file_of(target: str | None) -> str | None:
    """Of FILE:NAME."""
    if target is None or target.startswith(given.SCHEME):
        return None
    return target.rpartition(":")[0]


def _files_among(locations: list[str | None]) -> list[str]:
    return [each for each in locations if each and not each.startswith(("pkg://", given.SCHEME))]
