"""Turns the settings into a server's command line and environment."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configs.credentials import is_secret_name
from configs.errors import LockstepError
from configs.schema import RolloutConfig
from rollout.engines.servers.cpu import adapt_to_cpu
from rollout.engines.servers.dialect import Dialect, Launch, ServerSpec
from rollout.engines.servers.interpreter import inherited_python_path, output_of, server_python
from rollout.engines.servers.sglang import SGLang
from rollout.engines.servers.vllm import VLLM
from workers.cluster.devices.device import LOOPBACK_INTERFACE, interface_of
from workers.model.files import write_unquantized_config

DIALECTS: dict[str, Dialect] = {"vllm": VLLM(), "sglang": SGLang()}


def require_engine(config: RolloutConfig, section: str) -> None:
    python = server_python(config)
    engine = config.name
    key = f"{section}.server_python"
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{engine}'))"
    if output_of(python, probe, key) is None:
        raise LockstepError(
            f"{engine} is not installed for {python}. Run `scripts/install_engine {engine}` (with --cpu to test "
            f"without a GPU), and set {key} to the path that it prints."
        )


def users_flags(config: RolloutConfig, section: str) -> dict[str, Any]:
    given = config.engine_kwargs.vllm if config.name == "vllm" else config.engine_kwargs.sglang
    flags = {name.replace("_", "-"): value for name, value in given.items() if value is not None}
    if clashes := sorted(flags.keys() & DIALECTS[config.name].reserved_flags):
        raise LockstepError(
            f"{section}.engine_kwargs.{config.name} cannot set {', '.join(clashes)}: "
            "Lockstep's results or the server's safety depend on it. Remove it."
        )
    if secrets := [name for name, value in flags.items() if isinstance(value, str) and is_secret_name(name)]:
        raise LockstepError(
            f"{section}.engine_kwargs.{config.name}: {secrets[0]} would show on the server's command line. "
            "Put it in the environment, as with HF_TOKEN."
        )
    return flags


def server_command(spec: ServerSpec, port: int, scratch: Path, threads: int) -> tuple[list[str], dict[str, str]]:
    """The environment holds only what is added to the launching process's."""
    dialect = DIALECTS[spec.config.name]
    python = server_python(spec.config)
    if spec.is_dequantized:  # No override will do: some of the servers' models only ask whether the field is there.
        write_unquantized_config(spec.model, spec.section, scratch / "model")
        spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, path=str(scratch / "model")))
    launch = dialect.launch(spec, port, scratch)
    if spec.device_type == "cpu":
        adapt_to_cpu(launch, spec, threads)
    flags = launch.flags | users_flags(spec.config, spec.section)
    command = [python, *launch.program]
    for name, value in flags.items():
        command += _words(name, value, dialect.negation_prefix)
    return command, _environment(launch, spec, python)


def _environment(launch: Launch, spec: ServerSpec, python: str) -> dict[str, str]:
    inherited = inherited_python_path(python).split(os.pathsep)
    environment = {
        **launch.environment,
        "PYTHONPATH": os.pathsep.join([*map(str, launch.python_path), *filter(None, inherited)]),
        "PYTHONSAFEPATH": "1",  # Keeps the user's working directory off the server's path.
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if not spec.span:
            environment[name] = LOOPBACK_INTERFACE
        elif interface := os.environ.get(name) or interface_of(spec.address):
            environment[name] = interface
    for name in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        # The allocators that let a server release its memory refuse this option.
        options = os.environ[name].split(",")
        environment[name] = ",".join(option for option in options if "expandable_segments" not in option)
    if spec.config.checkpoint_engine.backend == "nccl":
        # Both ends of a group must agree on it, and SGLang turns it off unless it is set.
        environment["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "1")
    return environment


def _words(name: str, value: Any, negation_prefix: str | None) -> Iterator[str]:
    if value is None or (value is False and negation_prefix is None):
        return
    yield f"--{negation_prefix}{name}" if value is False else f"--{name}"
    if isinstance(value, dict):
        yield json.dumps(value)
    elif isinstance(value, list):
        yield from map(str, value)
    elif not isinstance(value, bool):
        yield str(value)
