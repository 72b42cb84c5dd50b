"""The forms of settings that `train` takes, and sweeps."""

from pathlib import Path

import hydra
import numpy as np
import pytest
from hydra.core.hydra_config import HydraConfig
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from configs.errors import LockstepError
from configs.settings import config_from
from configs.sweep import runs_of

KWARGS = "reward.custom_reward_function.reward_kwargs"
YAML = "data: {train_files: [a.jsonl, b c.jsonl]}\ntrainer: {seed: 7}\nactor_rollout_ref: {actor: {optim: {lr: 0.5}}}"


def test_a_list_a_mapping_and_a_file_give_one_config(tmp_path):
    (tmp_path / "mine.yaml").write_text(YAML)
    listed = ["data.train_files=[a.jsonl,'b c.jsonl']", "trainer.seed=7", "actor_rollout_ref.actor.optim.lr=0.5"]
    expected = config_from(listed, None)
    assert (expected.data.train_files, expected.data.seed) == (("a.jsonl", "b c.jsonl"), 7)
    mixed = {
        "data.train_files": (Path("a.jsonl"), "b c.jsonl"),
        "+trainer.seed": np.int64(7),
        "actor_rollout_ref": {"actor.optim": {"lr": np.float32(0.5)}},
    }
    for settings in (mixed, OmegaConf.create(YAML), tmp_path / "mine.yaml", str(tmp_path / "mine.yaml")):
        assert config_from(settings, None) == expected


def test_settings_are_laid_over_a_recipe_or_a_file(tmp_path):
    config = config_from({"trainer.seed": 3}, "recipes/arithmetic_grpo")
    assert (config.trainer.seed, config.algorithm.adv_estimator) == (3, "grpo")
    (tmp_path / "mine.yaml").write_text(YAML)
    config = config_from(["trainer.seed=3"], tmp_path / "mine.yaml")
    assert (config.trainer.seed, config.actor_rollout_ref.actor.optim.lr) == (3, 0.5)


def test_a_dot_in_a_name_of_the_users_own_stays_in_it():
    config = config_from({KWARGS: {"by.source": {"a.b": 1}}, f"{KWARGS}.scale": 2}, None)
    assert config.reward.custom_reward_function.reward_kwargs == {"by.source": {"a.b": 1}, "scale": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer.sede": 1}, "unknown key trainer.sede. Did you mean trainer.seed"),
        ({"trainer": {"seed": -1}}, "trainer.seed must be at least 0"),
        ({"reward.custom_reward_function.path": len}, "reward=my_function"),
        ({"trainer": 1, "trainer.seed": 1}, "trainer has also been given a value"),
        ("trainer.seed=1", "Put overrides in a list"),
        ("conf/absent.yaml", "There is no YAML file .*conf/absent.yaml"),
        (None, "must be a list, a mapping or a YAML file"),
        ([("trainer.seed", 1)], "An override must be text"),
        (["trainer.seed=1,2"], "--multirun"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(LockstepError, match=message):
        config_from(settings, None)


def test_the_callers_own_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "theirs.yaml").write_text("rate: 1")
    with hydra.initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.2"):
        assert config_from(["trainer.seed=5"], None).trainer.seed == 5
        tree = hydra.compose("theirs", ["rate=2"], return_hydra_config=True)
        assert (tree.rate, tree.hydra.job.name, str(hydra.version.getbase())) == (2, "theirs", "1.2")
        assert "lockstep" not in str(tree.hydra.runtime.config_sources) and not HydraConfig.initialized()


def test_a_sweep_has_every_combination_under_a_short_name():
    runs = runs_of(["actor_rollout_ref.actor.optim.lr=1e-5,0.1", "data.shuffle=false", "critic.optim.lr=range(1,3)"])
    assert [run.name for run in runs] == [
        f"actor.optim.lr={actor},critic.optim.lr={critic}" for actor in ("1e-05", "0.1") for critic in (1, 2)
    ]
    configs = [config_from(run.overrides, None) for run in runs]
    rates = [(config.actor_rollout_ref.actor.optim.lr, config.critic.optim.lr) for config in configs]
    assert rates == [(1e-5, 1), (1e-5, 2), (0.1, 1), (0.1, 2)]
    assert not any(config.data.shuffle for config in configs)


@given(st.lists(st.text("ab/.~ é*", min_size=1, max_size=120), min_size=2, max_size=3, unique=True))
def test_any_values_give_different_names_of_single_folders(values):
    runs = runs_of(["trainer.experiment_name=" + ",".join(f"'{value}'" for value in values)])
    assert len({run.name for run in runs}) == len(values)
    assert all(Path(run.name).parts == (run.name,) and len(run.name.encode()) < 128 for run in runs)


def test_a_swept_credential_is_not_in_a_folders_name():
    assert [run.name for run in runs_of([f"+{KWARGS}.api_key=hunter2abc,hunter3abc"])] == ["api_key=1", "api_key=2"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.seed=1"], "needs an override with several values"),
        (["trainer.seed=1,1"], "seed=1 2 times"),
        (["trainer.seed=interval(0,1)"], "must list its values"),
        (["trainer.seed=range(1000000000)", "data.seed=range(1000000000)"], "at most 1000 runs"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused(overrides, message):
    with pytest.raises(LockstepError, match=message):
        runs_of(overrides)
