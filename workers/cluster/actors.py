"""Starts a run's Ray actors, and ends them with the run, since Ray may outlive it."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

from workers.cluster.devices.host_allocator import allocator_variables

_WORKING_FOLDER = "LOCKSTEP_WORKING_FOLDER"
_JOBS_HOOK = "LOCKSTEP_JOBS_SETUP_HOOK"
_END_SECONDS = 10.0


@dataclass
class _Scope:
    variables: dict[str, str] = field(default_factory=dict)
    actors: list[Any] = field(default_factory=list)


_scopes = [_Scope()]  # Like Ray's connection, it belongs to the process.


@contextlib.contextmanager
def actors_of_a_run(setup_hook: str, variables: Mapping[str, str]) -> Iterator[None]:
    """`setup_hook` names a function that each of their processes runs first. It must call `settle_worker`."""
    own = {
        _WORKING_FOLDER: str(Path.cwd()),
        _JOBS_HOOK: _variables_of_the_job().get(WORKER_PROCESS_SETUP_HOOK_ENV_VAR, ""),
        WORKER_PROCESS_SETUP_HOOK_ENV_VAR: setup_hook,
    }
    scope = _Scope({**variables, **own})
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.remove(scope)
        end_actors(scope.actors)


def _variables_of_the_job() -> dict[str, str]:
    return ray.get_runtime_context().runtime_env.get("env_vars") or {}


def worker_options(computes_on_cpu: bool = False) -> dict[str, Any]:
    """For a task, or an actor that its owner ends."""
    variables = dict(_scopes[-1].variables)
    if computes_on_cpu:
        variables |= allocator_variables(_variables_of_the_job() | variables)
    return {"runtime_env": {"env_vars": variables}}


def start_actor(actor_class: type, *args: Any, **options: Any) -> Any:
    remote_class: Any = ray.remote(actor_class)
    actor = remote_class.options(**worker_options(), **options).remote(*args)
    _scopes[-1].actors.append(actor)
    return actor


def end_actors(actors: list[Any]) -> None:
    """It waits for their end, since whatever comes next may need their memory."""
    for actor in actors:
        ray.kill(actor)
    # Not by a call that fails: one that reaches an async actor as it exits makes Ray abort, with a long trace.
    deadline = time.monotonic() + _END_SECONDS
    while any(actor._get_local_state() == ActorTableData.ALIVE for actor in actors) and time.monotonic() < deadline:
        time.sleep(0.01)


def enter_folder(folder: str | Path) -> None:
    """Relative paths should mean what they mean to the driver. This node may not have its folder."""
    with contextlib.suppress(OSError):
        os.chdir(folder)


def settle_worker() -> None:
    """On a cluster a worker starts in Ray's folder. Our hook also took the place of the job's own."""
    enter_folder(os.environ.get(_WORKING_FOLDER, "."))
    hook = os.environ.get(_JOBS_HOOK)
    error = load_and_execute_setup_hook(hook) if hook else None
    if error:
        raise RuntimeError(error)
