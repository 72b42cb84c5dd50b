"""Starts vLLM's or SGLang's servers, for the policy or for a frozen model."""

import contextlib
import dataclasses
from pathlib import Path

from configs.checks.engine import server_problems
from configs.errors import Findings, Problems
from configs.roles import EngineSpec
from configs.schema import RolloutConfig
from rollout.engines.backend import Connect, ServedModel
from rollout.engines.log_prob_check import LogProbCheck, Probe
from rollout.engines.protocol import Engine, FrozenEngine
from rollout.engines.servers.command import require_engine, users_flags
from rollout.engines.servers.dialect import ServerSpec
from rollout.engines.servers.engine import ServerClient, ServerEngine
from rollout.engines.servers.fleet import Fleet, choose_transport
from workers.cluster.pool import Pool
from workers.model.family import family_of
from workers.model.files import is_stored_quantized, load_model_config
from workers.roles.roster import Roles


class ServerBackend:
    def check(
        self, engine: EngineSpec, device_type: str, devices_per_node: int, is_here: bool, findings: Findings
    ) -> None:
        findings.attempt(users_flags, engine.config, engine.section)
        findings.attempt(choose_transport, engine.config.checkpoint_engine.backend, device_type, devices_per_node)
        findings.attempt(_require_support, engine, device_type)
        if is_here:
            findings.attempt(require_engine, engine.config, engine.section)

    def start_policy(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> Connect:
        fleet = _start_fleet(model, pool, logs, stack)
        if model.is_colocated:
            fleet.sleep()

        def connect(roles: Roles, probe: Probe) -> Engine:
            check = LogProbCheck(roles.actor, model.engine.config, probe, model.context_length)
            return ServerEngine(fleet, roles.actor, check)

        return connect

    def start_frozen(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> FrozenEngine:
        fleet = _start_fleet(model, pool, logs, stack)
        clients = [ServerClient(server) for server in fleet.servers]
        return FrozenEngine(
            clients, fleet.sequences_per_server, watches_progress=True, wake=fleet.wake, sleep=fleet.sleep
        )


def _require_support(engine: EngineSpec, device_type: str) -> None:
    problems = list(server_problems(engine, device_type))
    if problems:
        raise Problems(problems)


def _as_served(model: ServedModel, pool: Pool) -> RolloutConfig:
    """Without experts, vLLM's data-parallel ranks share nothing, and those that span nodes would all meet at one port.

    So each becomes a server of its own.
    """
    config = model.engine.config
    rank_spans_nodes = config.devices_per_replica // config.data_parallel_size > pool.devices_per_node
    if config.name != "vllm" or not rank_spans_nodes:
        return config
    has_experts = family_of(load_model_config(model.role.model, model.role.path_key)).expert_sizes
    return config if has_experts else dataclasses.replace(config, data_parallel_size=1)


def _start_fleet(model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> Fleet:
    config = _as_served(model, pool)
    _require_support(model.engine, pool.device_type)
    routes = None
    if model.engine.records_routes:
        routes = family_of(load_model_config(model.role.model, model.role.path_key)).expert_sizes
    spec = ServerSpec(
        config,
        model.role.model,
        model.context_length,
        model.vocabulary_size,
        config.dtype_beside(pool.dtype),
        pool.device_type,
        model.task,
        model.engine.section,
        routes=routes,
        pictures=model.pictures,
        mtp=model.engine.mtp,
        is_dequantized=model.task == "policy" and is_stored_quantized(model.role.model, model.role.path_key),
    )
    fleet = Fleet(pool, spec, logs)
    stack.callback(fleet.close)
    fleet.start()
    return fleet
