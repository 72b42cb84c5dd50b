"""Starts a private Ray on this machine, joins a cluster, or uses the Ray that the caller has started."""

import contextlib
import ctypes
import functools
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from configs.credentials import holds_credential
from configs.errors import LockstepError, summarize
from workers.cluster.installation import with_our_checkout
from workers.cluster.processes.cores import usable_cores
from workers.cluster.processes.descendants import end_group_with_this_process
from workers.cluster.processes.environment import environment_with
from workers.cluster.ray_services import without_dashboard_services

logger = logging.getLogger("lockstep")

# Several CPU devices may share a core, so that a layout can be tried on a laptop.
_MIN_CPU_SLOTS = 8

_started_with: Mapping[str, Any] | None = None  # The options of a Ray that was started here, and is still up.


def is_private(ray_init: Mapping[str, Any]) -> bool:
    """Whether Ray's workers are on this machine, and see what the driver sees."""
    if is_the_callers():
        return False
    return bool((ray_init.get("address") or os.environ.get("RAY_ADDRESS") or "local") == "local")


def is_the_callers() -> bool:
    return ray.is_initialized() and _started_with is None


@contextlib.contextmanager
def ray_runtime(ray_init: Mapping[str, Any]) -> Iterator[None]:
    """Ray for the length of the block. One that is up already is used as it is, and left up."""
    global _started_with
    if ray.is_initialized():
        _name_unused_options(ray_init)
        yield
        return
    options = {name: value for name, value in ray_init.items() if value is not None}
    options.setdefault("logging_level", logging.ERROR)
    with contextlib.ExitStack() as stack:
        environment: dict[str, str] = {}
        if is_private(ray_init):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-")))
            options, environment = _as_private(options, home)
            # Ray reads its variable when it is imported, which has already happened in this process.
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            stack.enter_context(_with_a_token_of_its_own())
        else:
            options["runtime_env"] = {**(options.get("runtime_env") or {}), "env_vars": worker_variables(options)}
        watchers = stack.enter_context(contextlib.ExitStack())
        stack.callback(_shut_down)
        is_lean = is_private(ray_init) and not options["include_dashboard"]
        services_left_out = without_dashboard_services() if is_lean else contextlib.nullcontext()
        try:
            with environment_with(environment), services_left_out, _own_process_groups(watchers), _keeping_sigterm():
                ray.init(**options)
        except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
            raise LockstepError(f"Ray did not start. Check ray_kwargs.ray_init. {summarize(error)}") from None
        _started_with = ray_init
        try:
            yield
        finally:
            _started_with = None


def worker_variables(ray_init: Mapping[str, Any]) -> dict[str, str]:
    given = (ray_init.get("runtime_env") or {}).get("env_vars") or {}
    return {name: str(value) for name, value in given.items()}


def _name_unused_options(ray_init: Mapping[str, Any]) -> None:
    if not is_the_callers():
        return
    unused = [name for name, value in ray_init.items() if value is not None and name != "runtime_env"]
    unused += [f"runtime_env.{name}" for name in ray_init.get("runtime_env") or {} if name != "env_vars"]
    if unused:
        keys = ", ".join(f"ray_kwargs.ray_init.{name}" for name in unused)
        logger.warning("No effect, because this process has started Ray already: %s.", keys)


def _as_private(options: Mapping[str, Any], home: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The options and the environment that keep a local Ray on loopback, and from contacting anything."""
    # Without this file Ray asks cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = worker_variables(options)
    variables.setdefault("HOME", str(Path.home()))  # Users' code and the model cache need the real one.
    variables["PYTHONPATH"] = with_our_checkout(variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")))
    # Ray would put them on its workers' command lines. Its own environment reaches them too.
    hidden = [name for name, value in variables.items() if holds_credential(name, value)]
    environment = {name: variables.pop(name) for name in hidden}
    environment |= {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_enable_worker_prestart": "0",  # Our workers need a runtime environment, so these would only idle.
        "RAY_prestart_worker_first_driver": "0",
    }
    # Ray would keep its token under HOME, where workers with the real HOME would not find it.
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    private = {"include_dashboard": False, "num_cpus": max(usable_cores(), _MIN_CPU_SLOTS), **options}
    private["address"] = "local"
    private["runtime_env"] = {**(options.get("runtime_env") or {}), "env_vars": variables}
    return private, environment


@contextlib.contextmanager
def _with_a_token_of_its_own() -> Iterator[None]:
    """A process remembers the first token that it reads, and may use another Ray before or after ours."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler when it starts, and again when it ends, in C and so from any thread."""
    get_native = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    set_native = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    handler = signal.getsignal(signal.SIGTERM)
    native = get_native(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        set_native(signal.SIGTERM, native)


def _shut_down() -> None:
    with _keeping_sigterm():
        ray.shutdown()


@contextlib.contextmanager
def _own_process_groups(watchers: contextlib.ExitStack) -> Iterator[None]:
    """A signal to the driver's group must spare Ray, whose workers have yet to save. It still ends with the driver."""
    original: Any = services.ConsolePopen

    def start(command: list[str], **options: Any) -> Any:
        process = original(command, process_group=0, **options)
        if Path(command[0]).name == "raylet":  # Its agents would outlive it by a minute or more.
            watchers.enter_context(end_group_with_this_process(process.pid))
        return process

    with mock.patch.object(services, "ConsolePopen", start):
        yield


@contextlib.contextmanager
def editing_worker_output(edit: Callable[[str], str]) -> Iterator[None]:
    """Each line that Ray passes on from a worker or its children. Ray must start within the block."""
    original: Any = worker.print_to_stdstream

    @functools.wraps(original)
    def print_edited(data: dict[str, Any], *args: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            original({**data, "lines": [edit(line) for line in data.get("lines", ())]}, *args, **options)

    with mock.patch.object(worker, "print_to_stdstream", print_edited):
        yield


def scratch_folder() -> Path:
    """Ray's session folder on this node."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())
