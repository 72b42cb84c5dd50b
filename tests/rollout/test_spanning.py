"""Replicas that span nodes: their sizes, their placement, and their processes' shared fate."""

import asyncio
import sys
from types import SimpleNamespace

import psutil
import pytest
import ray

from configs.checks import check_config
from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.roles import roles_of
from configs.schema import ModelConfig, RolloutConfig
from rollout.engines.backend import ServedModel
from rollout.engines.servers.backend import _as_served
from rollout.engines.servers.command import server_command
from rollout.engines.servers.dialect import Call, ServerSpec, Span
from rollout.engines.servers.fleet import place_servers
from rollout.engines.servers.followers import Follower
from rollout.engines.servers.part import ServerPart, Site
from rollout.engines.servers.server import Server
from rollout.engines.servers.sizes import check_split_heads
from tests.support.models import tiny_config
from tests.support.sessions import config_with
from workers.cluster.actors import start_actor
from workers.cluster.faults import WorkerLost
from workers.decoding.requests import Request, Sampling


def sizes(tensor=1, pipeline=1, data=1):
    return {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline, "data_parallel_size": data}


@pytest.mark.parametrize(
    ("engine", "layout", "size"),
    [("vllm", (16, 1, 1), 16), ("vllm", (2, 1, 8), 16), ("sglang", (8, 2, 2), 16), ("sglang", (4, 1, 4), 4)],
)
def test_servers_fill_the_nodes_in_order(engine, layout, size):
    placed = place_servers(RolloutConfig(name=engine, **sizes(*layout)), "rollout", PoolShape(4, 8, "trainer"))
    assert placed == [range(first, first + size) for first in range(0, 32, size)]


@pytest.mark.parametrize(
    ("layout", "nodes", "fix"),
    [
        ((16, 2, 1), 3, "Lower those sizes, or use more devices"),
        ((4, 3, 1), 3, "make that product a multiple of 8"),
        ((16, 1, 1), 3, "It takes 2 nodes, so make trainer.nnodes a multiple"),
        ((6, 4, 1), 3, "make tensor_model_parallel_size a divisor or a multiple of 8"),
        ((4, 3, 2), 3, "make tensor_model_parallel_size x pipeline_model_parallel_size a divisor"),
    ],
)
def test_sizes_that_lie_unevenly_on_the_nodes_are_refused_by_name(layout, nodes, fix):
    settings = {"model.path": "model", "data.train_files": "t.jsonl", "trainer.n_gpus_per_node": 8}
    settings |= {f"rollout.{name}": value for name, value in {"name": "vllm", **sizes(*layout)}.items()}
    with pytest.raises(LockstepError, match=f"under actor_rollout_ref.rollout.*{fix}"):
        check_config(config_with(settings | {"trainer.nnodes": nodes}))


def test_a_server_may_copy_key_value_heads_but_cannot_split_a_head():
    model = tiny_config("llama", hidden_size=48, num_attention_heads=24, num_key_value_heads=4)
    for size in (1, 2, 4, 8, 12, 24):
        check_split_heads(RolloutConfig(name="vllm", **sizes(size)), "rollout", model)
    for size, nearest in [(6, 4), (16, 12)]:
        with pytest.raises(LockstepError, match=f"rollout.tensor_model_parallel_size={size} .* Set it to {nearest}"):
            check_split_heads(RolloutConfig(name="vllm", **sizes(size)), "rollout", model)


@pytest.mark.parametrize(("name", "per_node", "servers"), [("llama", 1, 2), ("llama", 2, 1), ("mixtral", 1, 1)])
def test_vllms_data_parallel_ranks_are_servers_apart_if_they_span_nodes_and_share_no_experts(
    name, per_node, servers, tiny_model
):
    rollout = {f"rollout.{key}": value for key, value in {"name": "vllm", **sizes(2, data=2)}.items()}
    [actor, *_] = roles_of(config_with({"model.path": tiny_model(name), **rollout}))
    config = _as_served(ServedModel(actor, "policy", 64, 64), SimpleNamespace(devices_per_node=per_node))
    assert len(place_servers(config, "rollout", PoolShape(4 // per_node, per_node, "trainer"))) == servers


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_a_server_that_spans_nodes_takes_the_users_network_interface(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    for span, interface in [(None, "lo"), (Span(("10.77.0.1", "10.77.0.2"), 1, 7001, 7002), "ib0")]:
        spec = ServerSpec(RolloutConfig(name=engine), ModelConfig("model"), 64, 64, "bfloat16", "cuda", span=span)
        command, environment = server_command(spec, 8123, tmp_path, 1)
        assert environment["NCCL_SOCKET_IFNAME"].startswith(interface) and "--host 127.0.0.1" in " ".join(command)


# As a real one does, the first part stays healthy and answers nothing once another has gone.
HANGING_SERVER = f"""#!{sys.executable}
import http.server, os, pathlib, sys, time
if sys.argv[1] == "-c":
    sys.exit()
folder = pathlib.Path(__file__).parent
node, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--node-rank", "--port"))
if node == "1":
    print("the second node speaks")
    if (folder / "broken").exists():
        sys.exit(3)
    (folder / "next").write_text(str(os.getpid()))
    (folder / "next").replace(folder / "second")
    time.sleep(600)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if (folder / "second").exists() else 503)
        self.end_headers()

    def do_POST(self):
        os.kill(int((folder / "second").read_text()), 9)
        (folder / "second").unlink()
        time.sleep(600)

http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
"""


def test_a_fault_on_another_node_ends_every_wait_with_its_log_and_all_parts_restart(local_ray, tmp_path):
    python = tmp_path / "python"
    python.write_text(HANGING_SERVER)
    python.chmod(0o755)
    spec = ServerSpec(RolloutConfig(name="vllm", server_python=str(python)), ModelConfig("m"), 64, 64, "float32", "cpu")
    first, second = (Site("127.0.0.1", [], 1, tmp_path / name) for name in ("first.log", "second.log"))
    follower = Follower(start_actor(ServerPart, num_cpus=0), second)
    server = Server()

    async def until_ready():
        while await server.startup_status() is not None:
            await asyncio.sleep(0.05)

    async def run():
        await server.launch(spec, first, "key", [follower])
        await until_ready()
        with pytest.raises(WorkerLost, match=r"(?s)lost its process on the node .*code -9.*second node speaks"):
            await server.control([Call("/sleep")])

        earlier = server._first.process._process.pid
        await server.relaunch()
        await until_ready()
        assert not psutil.pid_exists(earlier)
        request = asyncio.create_task(server.generate(Request((1,), Sampling(), 4, 0)))
        assert "lost its process on the node" in await server.next_loss() and not request.done()

        (tmp_path / "broken").touch()
        await server.relaunch()
        with pytest.raises(LockstepError, match=r"(?s)did not start.*code 3. The end of \S+second.log:\nthe second"):
            await until_ready()

        ray.kill(follower.part)
        with pytest.raises(WorkerLost, match="no node"):
            await server.resume("no node")
            await request
        with pytest.raises(LockstepError, match="It does not answer"):
            await server.startup_status()

    async def run_and_stop():
        try:
            await asyncio.wait_for(run(), 120)
        finally:
            await server.stop()

    asyncio.run(run_and_stop())
