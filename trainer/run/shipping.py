"""Which of the user's files a run takes to a cluster's nodes."""

import contextlib
import os
from pathlib import Path

from configs.components import components_of
from configs.errors import LockstepError
from configs.schema import Config
from configs.user_code import import_user_module
from configs.user_files import UserFiles
from workers.cluster.device import Device
from workers.cluster.runtime import is_private, scratch_folder


def install_files(device: Device, files: UserFiles) -> None:
    files.install(scratch_folder())


def files_to_ship(config: Config) -> UserFiles | None:
    """None for a private Ray, whose workers see what the driver sees."""
    if is_private(config.ray_kwargs.ray_init):
        return None
    rollout = config.actor_rollout_ref.rollout
    functions = [component.config.function.path for component in components_of(config.reward)]
    functions.append(config.actor_rollout_ref.actor.policy_loss.loss_mode.rpartition(":")[0])
    tools = [rollout.multi_turn.tool_config_path, *rollout.multi_turn.function_tool_path]
    for location in functions:
        if location and location.startswith("pkg://"):  # Only an import shows whether it is in the working folder.
            with contextlib.suppress(LockstepError):
                import_user_module(location, "")
    files = UserFiles.gather([*functions, *tools, rollout.agent.agent_loop_config_path, config.data.custom_cls.path])
    if (tools_yaml := rollout.multi_turn.tool_config_path) and not tools_yaml.startswith("pkg://"):
        path = Path(os.path.normpath(Path(tools_yaml).expanduser().absolute()))
        files.files[path] = path.read_bytes()  # An agent may read it for itself.
    return files
