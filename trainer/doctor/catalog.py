"""Every check, how the user picks some, and why one cannot run."""

from collections.abc import Iterator, Sequence
from typing import Any

from configs.errors import LockstepError
from configs.sections import ACTOR, CRITIC, REFERENCE, ROLLOUT
from trainer.doctor.job import Check
from trainer.doctor.site import ENGINES, NO_DEVICES, Site

# These two always run, and first: a bug report needs them, and the other checks follow from the devices.
VERSIONS = Check("versions", "Versions", "versions:check_versions")
DEVICES = Check("devices", "Devices", "devices:find_devices")

_STEP = "training.steps:check_step"
_ENGINE = "training.steps:check_engine"
_NCCL = "training.steps:check_nccl_step"
_RESUME = "training.resume:check_resume"


def _layout(tensor: int, pipeline: int, *roles: str) -> dict[str, Any]:
    settings = {}
    for role in roles:
        settings[f"{role}.tensor_model_parallel_size"] = tensor
        settings[f"{role}.pipeline_model_parallel_size"] = pipeline
    return settings


def _own_pools(*roles: str) -> dict[str, Any]:
    """One device for each, and one for the actor."""
    return {"trainer.n_gpus_per_node": 1} | {f"{role}.enable_resource_pool": True for role in roles}


def _training(name: str, subject: str, function: str, devices: int, settings: dict[str, Any], **needs: Any) -> Check:
    return Check(name, subject, function, devices, settings=settings, needs_storage=True, **needs)


def _layout_checks() -> Iterator[Check]:
    for name, tensor, pipeline, data in [
        ("dp2", 1, 1, 2),
        ("tp2", 2, 1, 1),
        ("pp2", 1, 2, 1),
        ("tp2-pp2", 2, 2, 1),
        ("tp2-pp2-dp2", 2, 2, 2),
    ]:
        subject = f"GRPO, TP {tensor} x PP {pipeline} x DP {data}"
        yield _training(f"layouts/{name}", subject, _STEP, tensor * pipeline * data, _layout(tensor, pipeline, ACTOR))
    yield _training("layouts/cp2", "GRPO, CP 2", _STEP, 2, {f"{ACTOR}.ulysses_sequence_parallel_size": 2})
    experts = {f"{ACTOR}.expert_model_parallel_size": 2, f"{ACTOR}.router_replay.mode": "R3"}
    experts[f"{ACTOR}.optim.lr"] = 6e-3  # At the usual rate, this model moves too little to show a stale engine.
    yield _training("layouts/ep2", "GRPO on experts, EP 2 with replayed routes", _STEP, 2, experts)
    subject = "GRPO on every device of every node"
    yield _training("layouts/cluster", subject, _STEP, 2, {}, takes_all_devices=True, needs_cluster=True)


def _server_checks(engine: str) -> Iterator[Check]:
    yield Check(f"{engine}/version", f"Versions of {engine}", "versions:check_engine_versions", engine=engine)
    graphs = {f"{ROLLOUT}.name": engine}
    eager = graphs | {f"{ROLLOUT}.enforce_eager": True}
    nccl = eager | {f"{ROLLOUT}.checkpoint_engine.backend": "nccl"}
    subject = f"GRPO on {engine}"
    yield _training(f"{engine}/step", subject, _ENGINE, 1, eager, engine=engine)
    yield _training(f"{engine}/tp2", f"{subject}, from TP 2", _STEP, 2, eager | _layout(2, 1, ACTOR), engine=engine)
    yield _training(
        f"{engine}/pools", f"{subject}, on its own pool", _STEP, 2, eager | _own_pools(ROLLOUT), engine=engine
    )
    yield _training(
        f"{engine}/graphs", f"{subject}, with CUDA graphs", _ENGINE, 1, graphs, engine=engine, needs_gpu=True
    )
    yield _training(f"{engine}/nccl", f"{subject}, synced by nccl", _NCCL, 2, nccl, engine=engine, needs_gpu=True)


def _all_checks() -> Iterator[Check]:
    yield VERSIONS
    yield DEVICES
    yield Check("collectives", "Collectives", "collectives:check_collectives", devices=2, takes_all_devices=True)
    yield Check("storage/rename", "Renaming a folder", "storage:check_rename", needs_storage=True)
    yield Check("storage/shared", "Shared storage", "storage:check_shared", needs_cluster=True, needs_storage=True)
    yield Check("sandbox", "The code sandbox", "sandbox:check_sandbox")
    yield _training("fast-parts", "The start-up checks of the fast parts", "training.steps:check_fast_parts", 1, {})
    yield _training("embedded/step", "GRPO on the embedded engine", _ENGINE, 1, {})
    yield _training("embedded/pools", "GRPO, the embedded engine on its own pool", _STEP, 2, _own_pools(ROLLOUT))
    ppo = "PPO, saved and resumed"
    yield _training("resume/one-device", ppo, _RESUME, 1, {})
    yield _training("resume/tp2-pp2", f"{ppo}, TP 2 x PP 2", _RESUME, 4, _layout(2, 2, ACTOR, CRITIC))
    yield _training("resume/pools", f"{ppo}, on four pools", _RESUME, 4, _own_pools(ROLLOUT, REFERENCE, CRITIC))
    yield from _layout_checks()
    for engine in ENGINES:
        yield from _server_checks(engine)


CHECKS = list(_all_checks())


def choose(wanted: Sequence[str], unwanted: Sequence[str]) -> list[Check]:
    """Without the two that always run."""
    chosen = _named(wanted) if wanted else CHECKS
    left_out = [VERSIONS, DEVICES, *_named(unwanted)]
    return [check for check in CHECKS if check in chosen and check not in left_out]


def _named(names: Sequence[str]) -> list[Check]:
    """A name is whole, or one side of the slash."""
    found = []
    for name in names:
        matches = [check for check in CHECKS if name in (check.name, *check.name.split("/"))]
        if not matches:
            raise LockstepError(f"No check is named {name!r}. --list shows the names.")
        found += matches
    return found


def why_skipped(check: Check, site: Site) -> str | None:
    options = site.options
    devices = site.devices
    if check.needs_cluster and not options.address:
        return "needs a cluster: give --address"
    if check.needs_storage and options.address and not options.storage:
        return "needs a folder that all nodes share: give --storage"
    if check.devices and devices == NO_DEVICES:
        return "no device was found"
    if check.needs_gpu and devices.type != "cuda":
        return "needs a GPU"
    if check.engine and not site.engine_python(check.engine):
        return f"{check.engine} was not found: give --{check.engine}-python"
    nodes = devices.nodes if check.takes_all_devices else 1
    available = nodes * devices.per_node
    if check.devices > available:
        return f"needs {check.devices} devices, has {available}"
    return None
