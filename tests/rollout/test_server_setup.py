"""Placement, command lines, processes and weight transports."""

import asyncio
import dataclasses
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from configs.checks import check_config
from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import ModelConfig, RolloutConfig
from configs.schema.rollout import EngineKwargsConfig
from rollout.engines.servers import interpreter, part, server
from rollout.engines.servers.command import DIALECTS, server_command
from rollout.engines.servers.dialect import ServerSpec, Span
from rollout.engines.servers.fleet import choose_transport, place_servers
from rollout.engines.servers.plugins.lockstep_transport import Sender, receive
from rollout.engines.servers.process import reserve_port
from rollout.engines.servers.sync import sender_of
from tests.support.in_process import build_actor
from tests.support.sessions import config_with
from workers.tokens.routes import ExpertSizes
from workers.training.buckets import BucketStream


def roles_config(drafts=None, **rollout):
    settings = {"model.path": "org/model", "data.train_files": "t.jsonl"}
    settings |= {f"model.mtp.{name}": value for name, value in (drafts or {}).items()}
    config = config_with(settings | {f"rollout.{name}": value for name, value in rollout.items()})
    check_config(config)
    return config.actor_rollout_ref


def gpu_command(scratch, routes=None, span=None, **rollout):
    roles = roles_config(**rollout)
    spec = ServerSpec(
        roles.rollout, roles.model, 700, 50, "bfloat16", "cuda", routes=routes, span=span, mtp=roles.model.mtp
    )
    return server_command(spec, 8123, scratch, 1)


def test_as_many_replicas_as_the_pool_holds(caplog):
    def place(nodes, per_node, **rollout):
        sizes = {"tensor_model_parallel_size": 2, "data_parallel_size": 2}
        return place_servers(roles_config(**sizes, **rollout).rollout, "rollout", PoolShape(nodes, per_node, "trainer"))

    assert place(2, 5, name="vllm") == [range(4), range(5, 9)]
    assert "leave 1 per node idle" in caplog.text
    assert place(1, 4, name="sglang") == [range(2), range(2, 4)]
    assert place(1, 25, name="vllm", pipeline_model_parallel_size=3) == [range(12), range(12, 24)]
    assert len(place(1, 25, name="sglang", pipeline_model_parallel_size=3)) == 4  # A server per data-parallel rank.
    with pytest.raises(LockstepError, match=r"needs 8 devices .* the pool has 4"):
        place(1, 4, name="vllm", pipeline_model_parallel_size=2)


def test_transports_and_who_feeds_whom():
    assert (choose_transport("auto", "cuda", 1), choose_transport("auto", "cpu", 1)) == ("ipc", "gloo")
    for backend, device_type in [("nccl", "cuda"), ("ipc", "cpu")]:
        with pytest.raises(LockstepError, match=f"backend={backend} cannot work"):
            choose_transport(backend, device_type, 1)
    assert [sender_of(rank, "ipc", 3) for rank in range(6)] == [0, 1, 2, 3, 4, 5]
    assert [sender_of(rank, "nccl", 3) for rank in range(6)] == [1, 2, 0, 4, 5, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "sglang", "mtp.enable": True}, "rollout.mtp.enable"),
        ({"name": "sglang", "disaggregation.prefill_replicas": 2}, "every server prefills and decodes"),
        ({"name": "vllm", "engine_kwargs.vllm.host": "example.org"}, "engine_kwargs.vllm cannot set host"),
        ({"name": "sglang", "engine_kwargs.sglang.speculative_accept_threshold_acc": 0.5}, "cannot set speculative"),
        ({"name": "vllm", "temperature": 0.001}, "at least 0.01"),
        ({"name": "sglang", "quantization": "fp8"}, "quantization is not supported on sglang"),
        ({"name": "vllm", "replay_top_p": True, "top_p": 0.9}, "replay_top_p is not supported on vllm"),
        ({"name": "sglang", "replay_top_p": True, "top_p": 0.9}, "needs a .*top_k from 1 to 4096"),
        ({"quantization": "fp8"}, "quantization is for vllm and sglang"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(LockstepError, match=message):
        gpu_command(tmp_path, **settings)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_gpu_path_has_no_cpu_workaround_and_sends_no_statistics(engine, tmp_path):
    command, environment = gpu_command(tmp_path, name=engine, mtp=None, server_python=sys.executable)
    assert (
        "cpu" not in " ".join([*command[1:], *environment]).lower() and "plugins/cpu" not in environment["PYTHONPATH"]
    )
    assert environment["DO_NOT_TRACK"] == "1"


@pytest.mark.parametrize(("engine", "keeps_weights"), [("vllm", "level=1"), ("sglang", "--enable-weights-cpu-backup")])
def test_a_reward_server_loads_its_files_keeps_them_asleep_and_may_be_quantized(engine, keeps_weights, tmp_path):
    rollout = RolloutConfig(name=engine, quantization="fp8")
    for config in (rollout, dataclasses.replace(rollout, quantization=None)):
        spec = ServerSpec(config, ModelConfig("org/model"), 700, 50, "bfloat16", "cuda", task="classifier")
        text = " ".join([*server_command(spec, 0, tmp_path, 1)[0], DIALECTS[engine].sleep(keep_weights=True)[0].route])
        assert "--load-format auto" in text and keeps_weights in text
        assert ("--quantization fp8" in text) == (config is rollout)


def test_the_environment_suits_sleeping_and_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64")
    _, environment = gpu_command(tmp_path, name="sglang", **{"checkpoint_engine.backend": "nccl"})
    assert (environment["PYTORCH_CUDA_ALLOC_CONF"], environment["NCCL_CUMEM_ENABLE"]) == ("max_split_size_mb:64", "1")


def test_a_sleeping_sglang_releases_its_graphs_unless_the_user_says_otherwise(tmp_path, monkeypatch):
    name = "SGLANG_MEMORY_SAVER_CUDA_GRAPH"
    assert gpu_command(tmp_path, name="sglang")[1][name] == "1"
    assert name not in gpu_command(tmp_path, name="sglang", free_cache_engine=False)[1]
    monkeypatch.setenv(name, "0")
    assert gpu_command(tmp_path, name="sglang")[1][name] == "0"


@pytest.mark.engine
def test_sglangs_workers_find_the_cuda_runtime_before_torch_is_imported(server_python, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/users/own")
    python = server_python("sglang")
    environment = gpu_command(tmp_path, name="sglang", server_python=python)[1]
    program = "import ctypes; ctypes.CDLL('libcudart.so.13'); print(open('/proc/self/maps').read())"
    loaded = subprocess.check_output([python, "-c", program], env=environment, text=True)
    assert "site-packages/nvidia/cu13/lib/libcudart.so.13" in loaded
    assert environment["LD_LIBRARY_PATH"].endswith(":/the/users/own")


@pytest.mark.engine
def test_the_nccl_transport_refuses_two_versions(server_python, tmp_path, monkeypatch):
    """SGLang's test environment has a real NCCL. The trainer's has none, so a script stands for its interpreter."""
    config = RolloutConfig(name="sglang", server_python=server_python("sglang"))
    trainers = tmp_path / "python"
    trainers.touch(0o755)
    monkeypatch.setattr(sys, "executable", str(trainers))
    trainers.write_text("#!/bin/sh\necho 2.29.7")
    with pytest.raises(LockstepError, match=r"the trainer has 2\.29\.7 and \S+ has 2\.30\.7\. Use ipc"):
        interpreter.require_our_nccl(config, "rollout")
    for answer in ("echo 2.30.7", "exit 1"):
        trainers.write_text(f"#!/bin/sh\n{answer}")
        interpreter.require_our_nccl(config, "rollout")


@pytest.mark.skipif(sys.platform != "linux", reason="the servers run only on Linux")
def test_a_reserved_port_is_free_for_its_server_alone():
    with reserve_port() as reservation:
        address = reservation.getsockname()
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        for _ in range(30_000):  # Several times as many as there are ports to choose from.
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname() != address
        for _ in range(2):  # Again after a restart.
            with socket.create_server(address) as server, socket.create_connection(address):
                server.accept()[0].close()


PARSERS = {
    "vllm": """
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, skip = make_arg_parser(FlexibleArgumentParser()), 4
""",
    "sglang": """
from sglang.srt.server_args import ServerArgs
parser, skip = argparse.ArgumentParser(allow_abbrev=False), 3
ServerArgs.add_cli_args(parser)
""",
}
CHANGED = {
    "gpu_memory_utilization": 0.7,
    "load_format": "safetensors",
    "max_num_seqs": 9,
    "max_num_batched_tokens": 999,
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
    "enforce_eager": True,
    "free_cache_engine": False,
    "cudagraph_capture_sizes": "[1,8]",
    "scheduling_policy": "priority",
    "disable_log_stats": False,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 3,
    "data_parallel_size": 4,
    "span": Span(("10.77.0.1", "10.77.0.2"), 1, 7001, 7002),
    "engine_kwargs.vllm.kv_cache_dtype": "fp8_e4m3",
    "engine_kwargs.sglang.kv_cache_dtype": "fp8_e4m3",
}
# By the engine's name of a setting: its value by default, and with CHANGED.
PARSED = {
    "vllm": {
        "gpu_memory_utilization": (0.5, 0.7),
        "quantization": (None, "fp8"),
        "max_model_len": (700, 700),
        "language_model_only": (True, True),
        "max_num_seqs": (256, 9),
        "max_num_batched_tokens": (8192, 999),
        "enable_prefix_caching": (True, False),
        "enable_chunked_prefill": (True, False),
        "enforce_eager": (False, True),
        "enable_sleep_mode": (True, False),
        "cudagraph_capture_sizes": (None, [1, 8]),
        "scheduling_policy": ("fcfs", "priority"),
        "disable_log_stats": (True, False),
        "tensor_parallel_size": (1, 2),
        "pipeline_parallel_size": (1, 3),
        "data_parallel_size": (1, 4),
        "enable_expert_parallel": (False, True),
        "master_addr": ("127.0.0.1", "10.77.0.1"),
        "master_port": (29501, 7001),
        "headless": (False, True),
        "api_server_count": (1, None),
    },
    "sglang": {
        "mem_fraction_static": (0.5, 0.7),
        "context_length": (708, 708),
        "max_running_requests": (256, 9),
        "max_prefill_tokens": (8192, 999),
        "disable_radix_cache": (False, True),
        "chunked_prefill_size": (8192, -1),
        "disable_decode_cuda_graph": (False, True),
        "enable_memory_saver": (True, False),
        "cuda_graph_bs_decode": (None, [1, 8]),
        "schedule_policy": ("fcfs", "lpm"),
        "enable_metrics": (False, True),
        "tp_size": (1, 2),
        "pp_size": (1, 3),
        "ep_size": (1, 2),
        "dist_init_addr": (None, "10.77.0.1:7001"),
    },
}
COMMON = {
    "dtype": ("bfloat16", "bfloat16"),
    "load_format": ("dummy", "safetensors"),
    "kv_cache_dtype": ("auto", "fp8_e4m3"),
    "enable_return_routed_experts": (False, True),
    "host": ("127.0.0.1", "127.0.0.1"),
    "nnodes": (1, 2),
    "node_rank": (0, 1),
}


@pytest.mark.engine
@pytest.mark.parametrize("engine", PARSERS)
def test_the_engines_own_parser_reads_our_gpu_command_lines(engine, server_python, tmp_path):
    changed = CHANGED | ({"quantization": "fp8"} if engine == "vllm" else {"scheduling_policy": "lpm"})
    changed |= {"expert_parallel_size": 8 if engine == "vllm" else 2, "routes": ExpertSizes(2, 8, 2)}
    assert_parsed(engine, server_python(engine), [{}, changed], PARSED[engine] | COMMON, tmp_path)


# Likewise, with draft layers and with n-grams.
PARSED_DRAFTS = {
    "vllm": {
        "speculative_config": (
            {"method": "mtp", "num_speculative_tokens": 2, "draft_load_config": {"load_format": "auto"}},
            {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 2, "prompt_lookup_max": 5},
        ),
        "sleep_preserve_parameter_names": (["draft.*"], []),
        "per_request_spec_decode_metrics": ("summary", "summary"),
    },
    "sglang": {
        "speculative_algorithm": ("EAGLE", "NGRAM"),
        "speculative_num_steps": (5, 1),
        "speculative_eagle_topk": (2, None),
        "speculative_num_draft_tokens": (7, 4),
        "speculative_draft_load_format": ("auto", None),
        "enable_draft_weights_cpu_backup": (True, False),
        "context_length": (718, 708),
    },
}


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", PARSERS)
def test_the_engines_own_parser_reads_our_gpu_flags_for_drafts(engine, server_python, tmp_path):
    tree = {"speculative_num_steps": 5, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 7}
    kinds = [{"num_speculative_tokens": 2, **tree}, {"method": "ngram"}]
    settings = [{"drafts": {"enable_rollout": True, **kind}} for kind in kinds]
    expected = PARSED_DRAFTS[engine] | {"load_format": ("dummy", "dummy")}
    assert_parsed(engine, server_python(engine), settings, expected, tmp_path)


def assert_parsed(engine, python, settings, expected, tmp_path):
    commands = [gpu_command(tmp_path, name=engine, **each)[0] for each in settings]
    program = f"""import argparse, json, sys
{PARSERS[engine]}
parsed = [parser.parse_args(command[skip:]) for command in json.loads(sys.argv[1])]
print(json.dumps({{name: [getattr(each, name) for each in parsed] for name in sys.argv[2:]}}))"""
    roles = roles_config(name=engine, server_python=python)
    _, environment = server_command(ServerSpec(roles.rollout, roles.model, 700, 50, "float32", "cpu"), 0, tmp_path, 1)
    process = subprocess.run(
        [python, "-c", program, json.dumps(commands), *expected],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == {name: list(values) for name, values in expected.items()}


def test_a_servers_log_holds_no_credential(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-in-env-1")
    script = 'echo "with $HF_TOKEN"; printf plant; echo ed-in-flag-2; printf "last $LOCKSTEP_SERVER_KEY" >&2; exit 3'
    monkeypatch.setattr(part, "require_engine", lambda *_: None)
    monkeypatch.setattr(part, "scratch_folder", lambda: tmp_path)
    monkeypatch.setattr(part, "server_command", lambda *_: (["sh", "-c", script], {}))
    config = RolloutConfig(name="vllm", engine_kwargs=EngineKwargsConfig(vllm={"hf_token": "planted-in-flag-2"}))
    spec = ServerSpec(config, ModelConfig("model"), 64, 64, "float32", "cpu")

    async def start():
        owner = server.Server()
        await owner.launch(spec, part.Site("127.0.0.1", [], 1, tmp_path / "log"), "planted-as-key-3")
        try:
            while True:
                await owner.startup_status()
        finally:
            await owner.stop()

    with pytest.raises(LockstepError, match=r"(?s)exited with code 3.*last \*\*\*$"):
        asyncio.run(start())
    assert (tmp_path / "log").read_text() == "with ***\n***\nlast ***"


def test_a_server_and_its_children_die_with_a_killed_owner(tmp_path):
    program = f"""
import pathlib, time
from rollout.engines.servers.process import ServerProcess
server = ServerProcess(["sh", "-c", "trap '' TERM; sleep 600 & echo up; wait"], {{}}, pathlib.Path("{tmp_path}/log"))
while not server.log_tail(1):
    time.sleep(0.05)
print(flush=True)
time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(family) >= 3

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, family))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("transport", ["gloo", "folder"])
def test_buckets_deliver_the_tensors_of_the_models_files(transport, name, tiny_model, device, tmp_path):
    actor = build_actor(device, config_with({"model.path": tiny_model(name)}))
    sender, received, sizes = Sender(transport, tmp_path / "channel", 60), {}, []
    with ThreadPoolExecutor(1) as server:
        for bucket in iter(BucketStream(device, actor, "bfloat16", 5000, True, False).next, None):
            ticket = json.loads(json.dumps(sender.offer(bucket)))
            received |= server.submit(receive, ticket, torch.device("cpu")).result(60)
            sender.release()
            sizes.append(sum(tensor.nbytes for _, tensor in bucket))
    stored = {name: tensor.bfloat16() for name, tensor in load_file(tiny_model(name) / "model.safetensors").items()}
    torch.testing.assert_close(received, stored, atol=0, rtol=0)
    assert len(sizes) > 3 and max(sizes) <= 5000


def test_a_stage_that_reads_late_still_gets_its_own_bucket(tmp_path):
    sender, tickets = Sender("folder", tmp_path / "channel", 60), []
    for value in (1.0, 2.0):
        tickets.append(sender.offer([("weight", torch.tensor([value]))]))
        sender.release()
    assert [receive(ticket, torch.device("cpu"))[0][1].item() for ticket in tickets] == [1.0, 2.0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("engine", "size", "flag", "actual"), [("vllm", 2, "--enable-expert-parallel", 4), ("sglang", 4, "--ep-size 2", 2)]
)
def test_a_size_for_the_experts_that_an_engine_cannot_follow_is_named(engine, size, flag, actual, tmp_path, caplog):
    sizes = {"tensor_model_parallel_size": 2, "data_parallel_size": 2, "expert_parallel_size": size}
    assert flag in " ".join(gpu_command(tmp_path, name=engine, **sizes)[0])
    assert f"expert_parallel_size={size} acts as {actual}" in caplog.text
