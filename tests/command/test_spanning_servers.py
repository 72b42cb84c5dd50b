"""Replicas that span two nodes, on real servers and through the real command."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import ADDRESSES, two_nodes
from tests.support.command import REWARD, read_lines, read_metrics, toy_settings
from tests.support.faults import GATE, NEVER, hold_at
from tests.support.models import plain_logits
from tests.support.processes import descendants_with_argument
from tests.support.served import save_served

pytestmark = [pytest.mark.engine, pytest.mark.slow]

GRPO = {
    "algorithm.adv_estimator": "grpo",
    "trainer.total_training_steps": 3,
    "trainer.nnodes": 2,
    "actor.optim.lr": 1e-2,
    "actor.use_kl_loss": True,  # It makes every row run, so that the mismatch metrics cover them all.
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": 0.1,
}


def assert_servers_followed(job, folder):
    assert job.code == 0, job.output
    metrics = read_metrics(folder / "run")
    assert list(metrics) == [1, 2, 3] and all(
        step["training/rollout_probs_diff_max"] < 1e-3 for step in metrics.values()
    )
    assert metrics[3]["actor/kl_loss"] > 0.01, "the model should have moved far enough for stale weights to show"


def sizes(tensor=1, pipeline=1, data=1):
    return {
        "rollout.tensor_model_parallel_size": tensor,
        "rollout.pipeline_model_parallel_size": pipeline,
        "rollout.data_parallel_size": data,
    }


@pytest.fixture
def settings(engine, server_python, tiny_model, tmp_path):
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine)}
    return toy_settings(tmp_path, tiny_model("served")) | GRPO | server


def logs_in(folder):
    return sorted(log.name for log in folder.glob("*.log") if log.stat().st_size)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_two_stages_of_two_ranks_on_two_nodes(engine, settings, tmp_path):
    with two_nodes(tmp_path, cpus=(2, 2)) as cluster:
        job = cluster.submit(settings | sizes(tensor=2, pipeline=2) | {"trainer.n_gpus_per_node": 2})
    assert_servers_followed(job, tmp_path)
    assert logs_in(tmp_path / "run/servers") == [f"{engine}-0-node1.log", f"{engine}-0.log"]


@pytest.mark.parametrize(("engine", "experts"), [("vllm", False), ("vllm", True), ("sglang", False)])
def test_a_data_parallel_rank_on_each_node(engine, experts, settings, tmp_path):
    model = {"model.path": save_served("qwen3_moe", tmp_path / "model")} if experts else {}
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        job = cluster.submit(settings | sizes(data=2) | model)
    assert_servers_followed(job, tmp_path)
    assert ("vllm-0-node1.log" if engine == "vllm" else "sglang-1.log") in logs_in(tmp_path / "run/servers")


def processes_of_the_server(model):
    """Those of each node, by its rank. The first of each is the one that the run has started."""
    found = {}
    for process in descendants_with_argument(str(model)):
        with contextlib.suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if "--node-rank" in words and process.name() != "sh" and process.parent().name().startswith("ray::"):
                found[int(words[words.index("--node-rank") + 1])] = [process, *process.children(recursive=True)]
    return found


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("lost", "own_pool"), [(1, True), (0, False)], ids=["second-own-pool", "first-colocated"])
def test_when_one_nodes_process_is_lost_both_restart_and_take_weights(lost, own_pool, engine, settings, tmp_path):
    (tmp_path / "my_reward.py").write_text(REWARD + GATE)
    settings |= sizes(tensor=2) | {
        "reward.custom_reward_function.name": "gated",
        "reward.custom_reward_function.reward_kwargs.folder": tmp_path,
        "reward.timeout": 600,
    }
    if own_pool:
        settings |= {"rollout.enable_resource_pool": True, "rollout.nnodes": 2, "rollout.n_gpus_per_node": 1}
    hold_at(tmp_path, 1)
    with ThreadPoolExecutor(1) as thread, two_nodes(tmp_path, cpus=(2, 2)) as cluster:
        running = thread.submit(cluster.submit, settings)
        while not (tmp_path / "held").exists():
            assert not running.done(), running.result().output
            time.sleep(0.1)
        before = processes_of_the_server(settings["model.path"])
        assert sorted(before) == [0, 1]
        before[lost][0].kill()
        psutil.wait_procs(before[lost][:1], timeout=2)
        hold_at(tmp_path, NEVER)
        job = running.result()
        assert not psutil.wait_procs([*before[0], *before[1]], timeout=10)[1]
        assert not processes_of_the_server(settings["model.path"])
    assert_servers_followed(job, tmp_path)
    assert job.output.count("Restarting that server") == 1 and "restart 1 of" not in job.output, job.output
    assert "exited with code -9" in job.output and any(
        f"Its part on the node {each}" in job.output for each in ADDRESSES
    )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_classifier_on_two_nodes_scores_like_transformers(engine, server_python, tiny_model, reward_model, tmp_path):
    """It shares the trainer's devices, so it sleeps and wakes in each step."""
    folder = reward_model("decoder")
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine), **sizes(tensor=2)}
    section = {"enable": True, "model_path": folder, **server}
    settings = toy_settings(tmp_path, tiny_model()) | {"trainer.nnodes": 2, "trainer.total_training_steps": 2}
    del settings["reward.custom_reward_function.path"]
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        job = cluster.submit(settings | {f"reward.reward_model.{name}": value for name, value in section.items()})
    assert job.code == 0, job.output
    assert logs_in(tmp_path / "run/servers/reward.reward_model") == [f"{engine}-0-node1.log", f"{engine}-0.log"]
    prompts = [row["prompt"][0]["content"] for row in read_lines(tmp_path / "train.jsonl")]
    lines = [line for line in read_lines(tmp_path / "rollouts/2.jsonl") if "<" not in line["output"]]
    assert len(lines) > 3
    for line in lines:
        [prompt] = [each for each in prompts if each in line["input"]]
        expected = plain_logits(folder, f"u:{prompt}<end>a:{line['output']}<end>").item()
        assert line["score"] == pytest.approx(expected, abs=1e-4)
