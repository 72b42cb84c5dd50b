"""Each mistake ends in a short message and exit code 1. `run_command` checks that no process is left."""

import pytest

from tests.support.command import run_command, run_warm, toy_settings

FAULTY = """
import contextlib, os, psutil, time

def raises(ground_truth, **others):
    return 1 / (ground_truth != "3")

def returns_nan(ground_truth, **others):
    return float("nan") if ground_truth == "3" else 1.0

def spins(ground_truth, **others):
    while ground_truth == "3":
        pass
    return 1.0

def kills_the_device(**others):
    for sibling in psutil.Process().parent().children():
        with contextlib.suppress(psutil.Error):  # An earlier call has killed it, or another process has just ended.
            if "DeviceHost" in " ".join(sibling.cmdline()):
                sibling.kill()
    return 1.0
"""


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        ({"trainer.totl_epochs": 1}, ["trainer.totl_epochs", "trainer.total_epochs"]),
        ({"data.train_files": "absent.jsonl"}, ["data.train_files", "absent.jsonl"]),
        ({"model.path": "nobody/nothing"}, ["actor_rollout_ref.model.path", "nobody/nothing"]),
        ({"ray_kwargs.ray_init.num_cpus": 1, "trainer.n_gpus_per_node": 2}, ["with 2 CPU", "with 1 CPU"]),
    ],
    ids=["key", "file", "model", "pool"],
)
def test_a_bad_setting(changes, fragments, tiny_model, tmp_path):
    settings = {**toy_settings(tmp_path, tiny_model()), **changes}
    run_command(tmp_path, settings, check=False, HF_HUB_OFFLINE="1").assert_refused(*fragments)


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("raises", ["train.jsonl, line 4", "ZeroDivisionError", 'faulty.py", line 5']),
        ("returns_nan", ["train.jsonl, line 4", "returned nan"]),
        pytest.param("spins", ["train.jsonl, line 4", "reward.timeout=2 s"], marks=pytest.mark.extended),
        pytest.param("kills_the_device", ["A worker process died"], marks=pytest.mark.extended),
    ],
)
def test_a_faulty_reward(name, fragments, tiny_model, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    function = {"reward.custom_reward_function.path": "faulty.py", "reward.custom_reward_function.name": name}
    settings = {**toy_settings(tmp_path, tiny_model()), **function, "reward.timeout": 2, "trainer.max_restarts": 0}
    settings["reward.trial_rows"] = 0
    run = run_warm if name == "returns_nan" else run_command
    run(tmp_path, settings, check=False).assert_refused(*fragments)
