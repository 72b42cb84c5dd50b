"""Starts the engine of any role. To add a kind, add its `Backend` here, and its name to `RolloutConfig.name`."""

import contextlib
import logging
from pathlib import Path

from configs.errors import Findings
from configs.replicas import count_replicas
from configs.roles import EngineSpec
from rollout.engines.backend import Backend, Connect, ServedModel
from rollout.engines.embedded import EmbeddedBackend
from rollout.engines.protocol import FrozenEngine
from rollout.engines.servers.backend import ServerBackend
from workers.cluster.pool import Pool

logger = logging.getLogger("lockstep")

BACKENDS: dict[str, Backend] = {"embedded": EmbeddedBackend(), "vllm": ServerBackend(), "sglang": ServerBackend()}


def check_engine(
    engine: EngineSpec, device_type: str, devices_per_node: int, is_here: bool, findings: Findings
) -> None:
    BACKENDS[engine.config.name].check(engine, device_type, devices_per_node, is_here, findings)


def start_policy_engine(model: ServedModel, pool: Pool, run_folder: Path, stack: contextlib.ExitStack) -> Connect:
    """Call it before the roles load, and its result after. The engine has no weights until its first sync."""
    return BACKENDS[model.engine.config.name].start_policy(model, pool, run_folder / "servers", stack)


def start_frozen_engine(model: ServedModel, pool: Pool, run_folder: Path, stack: contextlib.ExitStack) -> FrozenEngine:
    """On the trainer's pool it is left asleep."""
    config = model.engine.config
    engine = BACKENDS[config.name].start_frozen(model, pool, run_folder / "servers" / model.role.name, stack)
    if model.is_colocated:
        engine.sleep()
    else:
        engine.wake()
    count = count_replicas(config, model.engine.section, pool.shape)
    place = "the trainer's devices" if model.is_colocated else "its own pool"
    logger.info("%s: %d %s replica(s) on %s.", model.role.name, count, config.name, place)
    return engine
