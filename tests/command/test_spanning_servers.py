"""Replicas that span two nodes, on real servers and through the real command."""

import pytest

from tests.support.cluster import two_nodes
from tests.support.command import read_metrics, toy_settings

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


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("size", ["tensor_model_parallel_size"])
def test_a_replica_on_two_nodes_follows_the_actor(size, engine, server_python, tiny_model, tmp_path):
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine), f"rollout.{size}": 2}
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        job = cluster.submit(toy_settings(tmp_path, tiny_model("served")) | GRPO | server)
    assert_servers_followed(job, tmp_path)
