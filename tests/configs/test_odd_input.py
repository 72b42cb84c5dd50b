"""Overrides and config files as people write them, and what fuzzing found."""

import pytest

from configs.checks import check_config
from configs.compose import load_config
from configs.errors import LockstepError
from tests.support.sessions import config_with


@pytest.mark.parametrize(
    ("value", "files"),
    [("~/a b/données (1).csv", ("~/a b/données (1).csv",)), ("[~/a.jsonl, b/*.csv]", ("~/a.jsonl", "b/*.csv"))],
)
def test_paths_need_no_quotes(value, files):
    assert load_config([f"data.train_files={value}"]).data.train_files == files


@pytest.mark.parametrize(
    "override",
    ["data.seed=" + "9" * 400, "data.seed=" + "9" * 5000, "x" * 300 + "=1", "data.seed=" + "[" * 600 + "]" * 600],
    ids=["over a float", "over an int", "long key", "deep"],
)
def test_an_absurd_override_is_refused(override):
    with pytest.raises(LockstepError):
        load_config([override])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "group").mkdir()
    for name, text in [
        ("mine", "defaults:\n  - ppo_trainer\n  - group: a\n  - _self_\ndata:\n  prompt_key: é\n"),
        ("group/a", "# @package _global_\ndata:\n  seed: 7\n"),
    ]:
        (tmp_path / f"{name}.yaml").write_text(text, encoding, newline="\r\n")
    data = load_config([], str(tmp_path), "mine").data
    assert (data.prompt_key, data.seed) == ("é", 7)


GRPO = {"algorithm.adv_estimator": "grpo", "rollout.n": 2}


@pytest.mark.parametrize(
    ("settings", "off", "on"),
    [
        ({"critic.model.lora_alpha": 0}, {"critic.model.lora_rank": 0}, {"critic.model.lora_rank": 4}),
        ({"model.lora_alpha": 0}, {"model.lora_rank": 0}, {"model.lora_rank": 4}),
        ({"algorithm.kl_ctrl.horizon": 0, "algorithm.kl_ctrl.target_kl": 0}, {}, {"algorithm.use_kl_in_reward": True}),
        ({"critic.ppo_epochs": 0, "critic.ppo_micro_batch_size_per_gpu": 0}, GRPO, {}),
        ({"critic.use_dynamic_bsz": False}, GRPO, {}),
        ({"critic.enable_resource_pool": True, "critic.nnodes": 0}, GRPO, {}),
        ({"ref.log_prob_use_dynamic_bsz": False}, {}, {"actor.use_kl_loss": True}),
        ({"actor.tau_pos": 0}, {}, {"actor.policy_loss.loss_mode": "sapo"}),
        ({"rollout.gpu_memory_utilization": 0}, {}, {"rollout.name": "vllm"}),
    ],
)
def test_a_bad_value_stops_a_run_only_if_its_feature_is_on(settings, off, on):
    settings = {"model.path": "model", "data.train_files": "rows.jsonl", **settings}
    check_config(config_with(settings | off))
    with pytest.raises(LockstepError, match=r"must be|needs"):
        check_config(config_with(settings | on))
