"""Starts a private Ray on this machine, or joins a cluster."""

import contextlib
import functools
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, worker

from configs.credentials import holds_credential
from configs.errors import LockstepError, summarize
from workers.cluster.cores import usable_cores
from workers.cluster.descendants import end_group_with_this_process

# Several CPU devices may share a core, so that a layout can be tried on a laptop.
_MIN_CPU_SLOTS = 8


def is_private(ray_init: Mapping[str, Any]) -> bool:
    return bool((ray_init.get("address") or os.environ.get("RAY_ADDRESS") or "local") == "local")


@contextlib.contextmanager
def ray_runtime(ray_init: Mapping[str, Any], setup_hook: str | None = None) -> Iterator[None]:
    """Ray for the length of the block. `setup_hook` names a function that each worker runs first."""
    options = {name: value for name, value in ray_init.items() if value is not None}
    runtime_env = options["runtime_env"] = dict(options.get("runtime_env") or {})
    worker_env = runtime_env["env_vars"] = {
        name: str(value) for name, value in (runtime_env.get("env_vars") or {}).items()
    }
    if setup_hook:
        worker_env["LOCKSTEP_WORKING_FOLDER"] = str(Path.cwd())
        worker_env["LOCKSTEP_USERS_SETUP_HOOK"] = runtime_env.get("worker_process_setup_hook") or ""
        runtime_env["worker_process_setup_hook"] = setup_hook
    options.setdefault("logging_level", logging.ERROR)
    with contextlib.ExitStack() as stack:
        environment = {}
        if is_private(ray_init):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-")))
            options = {"include_dashboard": False, "num_cpus": max(usable_cores(), _MIN_CPU_SLOTS), **options}
            options["address"] = "local"
            worker_env.setdefault("HOME", str(Path.home()))  # Users' code and the model cache need the real one.
            # Ray would put them on its workers' command lines. Its own environment reaches them too.
            hidden = [name for name, value in worker_env.items() if holds_credential(name, value)]
            environment = {name: worker_env.pop(name) for name in hidden}
            environment |= _private_environment(home)
        watchers = stack.enter_context(contextlib.ExitStack())
        stack.callback(ray.shutdown)
        try:
            with _environment(environment), _own_process_groups(watchers):
                ray.init(**options)
        except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
            raise LockstepError(f"Ray did not start. Check ray_kwargs.ray_init. {summarize(error)}") from None
        yield


def _private_environment(home: Path) -> dict[str, str]:
    """Keeps a local Ray on loopback, and from contacting anything."""
    # Without this file Ray asks cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray reads this one when it is imported, which has already happened in this process.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Ray would keep its token under HOME, where workers with the real HOME would not find it.
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_enable_worker_prestart": "0",  # Our workers need a runtime environment, so these would only idle.
    }


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _own_process_groups(watchers: contextlib.ExitStack) -> Iterator[None]:
    """A signal to the driver's group must spare Ray, whose workers have yet to save. It still ends with the driver."""
    original: Any = services.ConsolePopen

    def start(command: list[str], **options: Any) -> Any:
        process = original(command, process_group=0, **options)
        if Path(command[0]).name == "raylet":  # Its agents would outlive it by a minute or more.
            watchers.enter_context(end_group_with_this_process(process.pid))
        return process

    setattr(services, "ConsolePopen", start)  # noqa: B010
    try:
        yield
    finally:
        setattr(services, "ConsolePopen", original)  # noqa: B010


def edit_worker_output(edit: Callable[[str], str]) -> None:
    """Each line that Ray passes on from a worker or its children. Call it before Ray starts."""
    original: Any = getattr(worker.print_to_stdstream, "__wrapped__", worker.print_to_stdstream)

    @functools.wraps(original)
    def print_edited(data: dict[str, Any], *args: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            original({**data, "lines": [edit(line) for line in data.get("lines", ())]}, *args, **options)

    worker.print_to_stdstream = print_edited


def scratch_folder() -> Path:
    """Ray's session folder on this node."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())
