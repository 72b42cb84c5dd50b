"""Jobs that are submitted to a running cluster."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ADDRESSES, two_nodes
from tests.support.command import read_lines, read_metrics, run_command, toy_settings

# Each imports a sibling, and says which node it ran on.
USER_FILES = {
    "where.py": "import ray\ndef node():\n    return ray.util.get_node_ip_address()",
    "scores/reward.py": "from helper import scored_on\ndef compute_score(solution_str, **others):\n"
    "    return {'score': len(set(solution_str)), 'scored_on': scored_on()}",
    "scores/helper.py": "import ray, time\ndef scored_on():\n    time.sleep(0.1)\n"
    "    return ray.util.get_node_ip_address()",
    "tools.py": "from rollout.tools import function_tool\nimport where\n@function_tool\ndef node():\n"
    "    '''Says where.'''\n    return where.node()",
    "agent.py": "from rollout.tools import ToolCall\n"
    "async def run(episode):\n    await episode.conversation().reply()\n"
    "    return {'metadata': {'ran_on': (await episode.tools.run(ToolCall('node', {}))).text}}",
    "agents.yaml": "- {name: mine, _target_: agent.run}",
}


def job_settings(tmp_path, model):
    """The working folder is the first node's alone. The rest of `tmp_path` is shared."""
    for name, text in USER_FILES.items():
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text(text)
    return toy_settings(tmp_path / "work", model) | {
        "data.val_files": "train.jsonl",
        "actor.optim.lr": 1e-3,
        "reward.custom_reward_function.path": "scores/reward.py",
        "reward.num_workers": 2,
        "rollout.agent.num_workers": 2,
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "rollout.agent.default_agent_loop": "mine",
        "rollout.multi_turn.function_tool_path": "tools.py",
        "trainer.default_local_dir": tmp_path / "run",
        "trainer.total_training_steps": 2,
        "trainer.test_freq": 2,
        "trainer.save_freq": 2,
    }


def assert_trained_and_resumes_on_one_node(job, settings, tmp_path):
    assert job.code == 0, job.output
    lines = read_lines(tmp_path / "work/rollouts/1.jsonl") + read_lines(tmp_path / "work/rollouts/2.jsonl")
    assert {line["scored_on"] for line in lines} == {line["metadata"]["ran_on"] for line in lines} == set(ADDRESSES)
    assert "global_step_2" in run_command(tmp_path / "work", settings | {"trainer.total_training_steps": 3}).output
    metrics = read_metrics(tmp_path / "run")
    assert all(metrics[step]["training/rollout_probs_diff_max"] < 1e-3 for step in (1, 2, 3))
    assert [step for step, own in metrics.items() if "val-core/toy/reward/mean@1" in own] == [0, 2, 3]


@pytest.mark.extended
def test_a_job_on_two_nodes_trains_validates_saves_and_resumes_on_one(tiny_model, tmp_path):
    settings = job_settings(tmp_path, tiny_model())
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        job = cluster.submit(settings | {"trainer.nnodes": 2, "critic.pipeline_model_parallel_size": 2})
    assert_trained_and_resumes_on_one_node(job, settings, tmp_path)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_on_the_second_node_gets_its_weights_from_the_first(engine, server_python, tiny_model, tmp_path):
    settings = job_settings(tmp_path, tiny_model("served"))
    split = "tensor_model_parallel_size" if engine == "vllm" else "pipeline_model_parallel_size"
    # Only the first node can hold the trainer's two devices.
    server = {
        "rollout.name": engine,
        "rollout.server_python": server_python(engine),
        "rollout.enable_resource_pool": True,
    }
    with two_nodes(tmp_path, cpus=(2, 1)) as cluster:
        job = cluster.submit(settings | server | {"trainer.n_gpus_per_node": 2, f"actor.{split}": 2})
    assert_trained_and_resumes_on_one_node(job, settings, tmp_path)


@pytest.mark.slow
def test_jobs_share_a_cluster_and_a_folder_that_one_node_cannot_see_is_found(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model()) | {
        "trainer.nnodes": 2,
        "trainer.total_training_steps": 1,
        "trainer.save_freq": 1,
    }
    folders = [tmp_path / "one", tmp_path / "other", tmp_path / "work/hidden"]
    jobs = [
        settings | {"trainer.default_local_dir": each, "trainer.rollout_data_dir": each / "rollouts"}
        for each in folders
    ]
    with two_nodes(tmp_path, cpus=(3, 3)) as cluster, ThreadPoolExecutor(3) as threads:
        one, other, hidden = threads.map(cluster.submit, jobs)
    assert (one.code, other.code) == (0, 0), one.output + other.output
    assert read_metrics(folders[0])[1]["actor/grad_norm"] == read_metrics(folders[1])[1]["actor/grad_norm"]
    assert hidden.code and f"the node(s) {ADDRESSES[1]} do not see" in hidden.output and "step:1" not in hidden.output
