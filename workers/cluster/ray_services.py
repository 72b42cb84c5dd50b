"""Leaves out what a private Ray runs only for a dashboard or an autoscaler. `ray.init` has no options for that."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ray._private import node, services, utils

from workers.cluster.processes.environment import environment_with

_REPORTS = ("RAY_enable_metrics_collection", "RAY_task_events_report_interval_ms")
_AGENT_FLAG = "--dashboard_agent_command"
# A raylet ends with its dashboard agent, and waits for it to name these ports unless it is told that there are none.
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_NO_AGENT = (
    f'{_AGENT_FLAG}=sh -c "exec sleep {2**31 - 1}"',  # The shell takes the arguments that the raylet adds.
    *(f"--{port}=-1" for port in _AGENT_PORTS),
    f"--undefok={','.join(_AGENT_PORTS)}",  # For a version that lacks one.
)


@contextlib.contextmanager
def without_dashboard_services() -> Iterator[None]:
    """Around `ray.init`. Each is a Python process of about 100 MB, and the start waits for two of them in turn."""
    original: Any = services.start_ray_process

    def start(command: list[str], *args: Any, **options: Any) -> Any:
        is_raylet = any(word.startswith(_AGENT_FLAG) for word in command)
        return original([*command, *_NO_AGENT] if is_raylet else command, *args, **options)  # The last value counts.

    with (
        environment_with({name: os.environ.get(name, "0") for name in _REPORTS}),
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(utils, "get_dashboard_dependency_error"),  # It imports them all to find out.
        mock.patch.object(services, "start_ray_process", start),
    ):
        yield
