"""What an evaluation takes from a run's stored settings, and what its options and overrides change."""

import dataclasses

import pytest

from configs.errors import LockstepError
from configs.secrets import shareable_settings
from configs.settings import config_from
from tests.support.command import as_mapping
from trainer.evaluate.arguments import parse_arguments
from trainer.evaluate.settings import config_to_generate, config_to_rescore, differences
from trainer.evaluate.targets import Dumps, Weights

RUN = {
    "model.path": "org/model",
    "model.lora_rank": 4,
    "data.train_files": [{"path": "a.csv", "prompt_template": r"${x}$ \${\pi}$"}],
    "data.system_prompt": r"Say *** and \${data.seed}",
    "data.val_holdout": 10,
    "data.val_max_samples": 5,
    "data.max_response_length": 100,
    "rollout.prompt_length": 512,
    "data.max_prompt_length": 600,
    "rollout.temperature": 0.7,
    "rollout.top_p": 0.9,
    "rollout.custom": {"a.b": [r"\${c}"]},
    "reward.components.one": {"type": "function", "function": {"path": "one.py", "name": "f"}},
    "algorithm.adv_estimator": "mine.py:estimator",
    "trainer.seed": 5,
    "trainer.logger": "wandb",
}


@pytest.fixture(scope="module")
def trained():
    return config_from(as_mapping(RUN), None)


def evaluated(trained, *words):
    target = Weights("run", settings=shareable_settings(trained))
    return config_to_generate(target, None, parse_arguments(["run", *words]))


def test_the_task_is_the_runs_own_to_the_letter_and_its_training_is_left_behind(trained):
    config = evaluated(trained)
    assert "${data.seed}" in trained.data.system_prompt and trained.actor_rollout_ref.rollout.custom == {
        "a.b": ["${c}"]
    }
    assert (config.data, config.reward) == (trained.data, trained.reward)
    assert config.actor_rollout_ref.rollout == trained.actor_rollout_ref.rollout
    assert config.actor_rollout_ref.model == trained.actor_rollout_ref.model
    assert config.algorithm.adv_estimator == "gae" and not config.trainer.logger


def test_options_and_overrides_win_and_reach_the_keys_that_follow_them(trained):
    words = ["data.max_response_length=512", "--data", "b (1).csv", "--samples", "4", "trainer.seed=6"]
    config = evaluated(trained, *words, "reward=null", "reward.custom_reward_function.path=two.py")
    rollout = config.actor_rollout_ref.rollout
    assert (rollout.response_length, rollout.seed, rollout.prompt_length) == (512, 6, 512)
    assert (rollout.val_kwargs.n, rollout.val_kwargs.temperature, rollout.val_kwargs.top_p) == (4, 0.7, 0.9)
    assert (config.data.val_files, config.data.val_holdout, config.data.val_max_samples) == (("b (1).csv",), 0, -1)
    assert not config.reward.components and config.reward.custom_reward_function.path == "two.py"
    named = differences(shareable_settings(trained), shareable_settings(config))
    assert "actor_rollout_ref.rollout.response_length: 100 -> 512" in named and "seed" not in str(named)


def test_a_model_borrows_all_but_the_model_and_a_new_reward_borrows_none_of_the_old(trained):
    settings = shareable_settings(trained)
    config = config_to_generate(Weights("org/other"), settings, parse_arguments(["org/other", "--temperature", "0.3"]))
    model = config.actor_rollout_ref.model
    assert (model.path, model.tokenizer_path, model.lora_rank) == ("org/other", "org/other", 0)
    assert config.reward == trained.reward and config.actor_rollout_ref.rollout.val_kwargs.temperature == 0.3
    reward = config_to_rescore(Dumps("dumps", None, {}, [], settings), parse_arguments(["dumps", "--rescore"])).reward
    assert not reward.components and reward.reward_kwargs.max_resp_len == 100


def test_a_credential_that_was_not_stored_is_asked_for(trained):
    rollout = dataclasses.replace(trained.actor_rollout_ref.rollout, custom={"api_key": "a1b2c3d4e5f6g7"})
    secret = dataclasses.replace(
        trained, actor_rollout_ref=dataclasses.replace(trained.actor_rollout_ref, rollout=rollout)
    )
    key = "actor_rollout_ref.rollout.custom.api_key"
    with pytest.raises(LockstepError, match=f"{key} was stored without its credential"):
        evaluated(secret)
    assert evaluated(secret, f"{key}=new").actor_rollout_ref.rollout.custom == {"api_key": "new"}
    assert evaluated(secret, f"~{key}").actor_rollout_ref.rollout.custom == {}


def test_the_note_names_a_files_own_settings_and_a_components_judge():
    def settings(entry, judge="a", **data):
        own = {"data.train_files": [{"path": "a.csv", **entry}], "data.val_holdout": 10}
        own["reward.components.one"] = {"type": "judge", "judge": {"template": "{response}", "model": judge}}
        own |= {f"data.{name}": value for name, value in data.items()}
        return shareable_settings(config_from(as_mapping(RUN | own), None))

    plain = settings({})
    assert differences(plain, settings({"scorer": "boxed", "system_prompt": None})) == [
        "scorer of a.csv: None -> 'boxed'",
        "system_prompt of a.csv: None -> 'off'",
    ]
    assert differences(plain, settings({}, "b")) == ["reward.components.one.judge.model: 'a' -> 'b'"]
    assert not differences(plain, settings({"scorer": "boxed"}, val_files=["b.csv"], val_holdout=0))
