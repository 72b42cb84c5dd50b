"""Every key of verl's acts, has no effect, or is refused."""

import logging
from operator import attrgetter

import pytest

from configs.checks import check_config
from configs.compose import load_config
from configs.errors import LockstepError
from configs.keys import is_known
from configs.schema import Config
from configs.verl.answers import Acts, NoEffect, NotBuilt, spelled_out
from configs.verl.sft_table import SFT_TABLE
from configs.verl.table import TABLE
from configs.verl.translate import answer_for
from tests.support.sessions import config_with, overrides
from tests.support.verl_scripts import NOT_BUILT, script_parameters


def value_of(config, key):
    return attrgetter(overrides({key: 0})[0][:-2])(config)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"reward_model.enable": True, "reward_model.model.path": "m"}, {"reward.reward_model.model_path": "m"}),
        ({"reward_model.reward_manager": "prime"}, {"reward.reward_manager.name": "naive"}),
        ({"reward_model.sandbox_fusion.url": "http://a"}, {"reward.sandbox_fusion.url": "http://a"}),
        (
            {"reward.overlong_buffer.enable": True, "data.max_response_length": 900},
            {"reward.reward_manager.name": "dapo", "reward.reward_kwargs.max_resp_len": 900},
        ),
        (
            {
                "actor.megatron.tensor_model_parallel_size": 2,
                "actor.ppo_micro_batch_size": 32,
                "trainer.n_gpus_per_node": 8,
            },
            {"ref.tensor_model_parallel_size": 2, "actor.ppo_micro_batch_size_per_gpu": 8},
        ),
        ({"ref.megatron.tensor_model_parallel_size": 4}, {"ref.tensor_model_parallel_size": 4}),
        ({"critic.model.fsdp_config.param_offload": True}, {"critic.fsdp.param_offload": True}),
        ({"rollout.name": "hf", "trainer.test_freq": False}, {"rollout.name": "embedded", "trainer.test_freq": -1}),
        ({"algorithm.adv_estimator": "rloo_vectorized"}, {"algorithm.adv_estimator": "rloo"}),
        (
            {"critic.optim.min_lr": 1e-6, "critic.optim.lr_decay_style": "cosine", "critic.grad_clip": 3},
            {"critic.optim.min_lr_ratio": 0.1, "critic.optim.lr_scheduler_type": "cosine", "critic.optim.clip_grad": 3},
        ),
        (
            {"model.lora.rank": 8, "model.lora.target_modules": "[linear_fc1]"},
            {"model.lora_rank": 8, "model.lora_alpha": 32, "model.target_modules": ("gate_proj", "up_proj")},
        ),
        ({"model.lora.rank": 8, "model.lora.alpha": 4}, {"model.lora_alpha": 4}),
        (
            {"trainer.remove_previous_ckpt_in_save": True},
            {"trainer.max_actor_ckpt_to_keep": 1, "trainer.max_critic_ckpt_to_keep": 1},
        ),
        ({"actor.fsdp_config.dtype": "float32", "critic.fsdp.dtype": "fp32"}, {"trainer.precision": "fp32"}),
        ({"actor.fsdp_config.mixed_precision.param_dtype": "fp32"}, {"trainer.precision": "fp32"}),
        (
            {
                "actor.veomni.param_offload": True,
                "ref.veomni.fsdp_size": 4,
                "critic.torchtitan.optimizer_offload": True,
            },
            {"actor.fsdp_config.param_offload": True, "ref.layout.fsdp_size": 4, "critic.fsdp.optimizer_offload": True},
        ),
        (
            {"actor.fsdp_config.offload_policy": True, "critic.veomni.enable_fsdp_offload": True},
            {"actor.fsdp_config.optimizer_streaming": True, "critic.fsdp.optimizer_streaming": True},
        ),
        (
            {"actor.engine.tp": 2, "actor.engine.pp": 3, "critic.torchtitan.pipeline_parallel_size": 4},
            {"actor.layout.tensor": 2, "actor.layout.pipeline": 3, "critic.layout.pipeline": 4},
        ),
        (
            {"actor.optim.lr_min": 1e-7, "actor.optim.lr_start": 1e-8, "actor.policy_loss.tau_neg": 2},
            {"actor.optim.min_lr_ratio": 0.1, "actor.optim.lr_warmup_init": 1e-8, "actor.tau_neg": 2},
        ),
        (
            {"model_engine": "veomni", "critic.optim.decay_type": "linear"},
            {"actor.optim.lr_scheduler_type": "cosine", "critic.optim.lr_scheduler_type": "linear"},
        ),
        (
            {"model_engine": "torchtitan", "actor.optim.warmup_style": "constant"},
            {"actor.optim.lr_scheduler_type": "constant", "critic.optim.lr_scheduler_type": "linear"},
        ),
        (
            {"actor.fsdp_config.turbo_config.memory.recompute": True, "model.enable_gradient_checkpointing": False},
            {"model.enable_gradient_checkpointing": True},
        ),
        ({"rollout.dtype": "bf16"}, {"rollout.dtype": "bfloat16"}),
        ({"data.custom_cls.path": "a.py", "data.level": 3}, {"data.custom_cls.options": {"level": 3}}),
    ],
)
def test_another_spelling_acts_and_is_logged(written, meant, caplog):
    caplog.set_level(logging.INFO)
    config = config_with(written)
    assert {key: value_of(config, key) for key in meant} == {
        key: pytest.approx(value) if isinstance(value, float) else value for key, value in meant.items()
    }
    assert "is read as" in caplog.text or "is passed to" in caplog.text


@pytest.mark.parametrize(
    "written",
    [
        {"actor.megatron.tensor_model_parallel_size": 2, "actor.tensor_model_parallel_size": 1},
        {"sandbox_fusion.url": "http://a", "reward_model.sandbox_fusion.url": "http://b"},
        {"actor.ppo_micro_batch_size": 4, "actor.ppo_micro_batch_size_per_gpu": 2},
    ],
)
def test_two_spellings_that_disagree_are_an_error_even_if_one_is_the_default(written):
    with pytest.raises(LockstepError, match="they disagree") as error:
        config_with(written)
    assert all(key in str(error.value) for key in written)


def test_keys_without_effect_are_listed_once_with_what_saves_memory_here(caplog):
    caplog.set_level(logging.INFO)
    idle = {
        "model.tiled_mlp.enabled": True,
        "reward_model.rollout.layered_summon": True,
        "model.override_config.attn_implementation": "sdpa",
        "ray_kwargs.ray_init.runtime_env.py_executable": "'uv -v run --frozen --all-packages --extra vllm'",
        "trainer.logger": "[console,mlflow]",
    }
    assert config_with(idle) == Config()
    assert [caplog.text.count(key) for key in idle] == [1] * 5
    assert "To save memory here, lower ppo_max_token_len_per_gpu" in caplog.text
    own = config_with({"ray_kwargs.ray_init.runtime_env.py_executable": "uv run"})
    assert own.ray_kwargs.ray_init["runtime_env"] == {"py_executable": "uv run"}


@pytest.mark.parametrize(
    "spelling",
    [
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "fsdp_config.turbo_config.distributed.ulysses_parallel_size",
        "megatron.context_parallel_size",
        "veomni.ulysses_parallel_size",
        "engine.cp",
    ],
)
def test_every_spelling_of_context_parallelism_acts(spelling):
    config = config_with({f"actor.{spelling}": 4, f"critic.{spelling}": 2})
    roles = config.actor_rollout_ref
    assert [each.layout.context for each in (roles.actor, roles.ref, config.critic)] == [4, 4, 2]


def test_megatrons_lora_defaults_count_only_beside_its_rank():
    both = {"model.lora_alpha": 16, "model.lora.alpha": 32}
    assert config_with(both | {"model.lora_rank": 8}).actor_rollout_ref.model.lora_alpha == 16
    with pytest.raises(LockstepError, match="they disagree"):
        config_with(both | {"model.lora.rank": 8})


def test_a_backend_chosen_as_a_config_group_is_named_with_its_keys(caplog):
    caplog.set_level(logging.INFO)
    config = load_config(["actor@actor_rollout_ref.actor=mlite_actor", *overrides({"actor.engine.vpp": 2})])
    assert config == Config() and "actor.engine.vpp: it only tunes Megatron Lite" in caplog.text


def test_verls_keys_for_less_traffic_act():
    keys = {"mixed_precision.reduce_dtype": "bf16", "reshard_after_forward": False}
    sharding = config_with({f"actor.fsdp_config.{key}": keys[key] for key in keys}).actor_rollout_ref.actor.fsdp_config
    assert (sharding.reduce_dtype, sharding.keep_gathered) == ("bf16", True)


def test_all_that_is_wrong_is_named_at_once_and_off_values_are_fine():
    wrong = {
        "model.mtp.enable_train": True,
        "trainer.device": "npu",
        "data.video_key": "films",
        "actor.megatron.override_transformer_config.moe_router_topk": 1,
        "actor.fsdp_config.mixed_precision.param_dtype": "fp16",
        "actor.fsdp_config.qat.enable": True,
        "actor.optim.eps": 1e-6,
        "skip.rollout.enable": True,
        "trainer.v1.sampler.custom_sampler.path": "mine.py",
        "trainer.v1.sampler.sync_refill_failed_groups": True,
        "data.sed": 1,
        "data.seed": -1,
    }
    with pytest.raises(LockstepError) as error:
        config_with(wrong)
    assert all(key in str(error.value) for key in wrong)
    off = {
        "model.mtp.enable_train": False,
        "trainer.v1.trainer_mode": "sync",
        "data.video_key": None,
        "reward_model": None,
    }
    assert config_with(off) == Config()


def test_what_a_script_sets_beside_a_switch_that_is_off_gets_a_notice(caplog):
    settings = {"model.path": "m", "data.train_files": "f", "rollout.multi_turn.enable": True}
    settings |= {"reward_model.enable": False, "reward_model.model.path": "r", "trainer.resume_from_path": False}
    check_config(
        config_with(settings | {"reward.reward_kwargs.overlong_buffer_cfg.len": 0, "data.video_key": "videos"})
    )
    assert "enable is false: reward.reward_model.model_path" in caplog.text and "there are no tools" in caplog.text


def test_a_users_own_mapping_is_left_alone():
    own = {"strategy": "a", "megatron": {"seed": 1}}
    config = config_with({"custom_reward_function.reward_kwargs": "{strategy: a, megatron: {seed: 1}}"})
    assert config.reward.custom_reward_function.reward_kwargs == own


@pytest.mark.parametrize("folder", [None, "config", "verl/trainer/config"])
def test_the_megatron_base_by_name(folder):
    config = load_config(["critic.megatron.pipeline_model_parallel_size=2"], folder, "ppo_megatron_trainer.yaml")
    assert config.critic.layout.pipeline == 2


def test_a_yaml_written_for_verl(tmp_path, recwarn):
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: [file://verl/trainer/config]}\n"
        "defaults: [ppo_megatron_trainer, _self_]\n"
        "actor_rollout_ref:\n"
        "  hybrid_engine: true\n"
        "  actor: {_target_: verl.workers.config.McoreActorConfig, megatron: {tensor_model_parallel_size: 2}}\n"
        "critic:\n"
        "  tensor_model_parallel_size: ${actor_rollout_ref.actor.megatron.tensor_model_parallel_size}\n"
        "custom_reward_function: {reward_kwargs: {weights: {a.b: 1, 3: x}}}\n"
    )
    config = load_config(["hydra.run.dir=.", "trainer.seed=3", "~trainer.seed"], str(tmp_path), "mine")
    assert (config.critic.layout.tensor, config.trainer.seed) == (2, 42) and not recwarn
    assert config.reward.custom_reward_function.reward_kwargs == {"weights": {"a.b": 1, 3: "x"}}


def test_no_row_of_supervised_training_is_hidden_by_another():
    for row in SFT_TABLE:
        value = row.only[0] if row.only else "transformer_engine.x"
        assert all(answer_for(key.replace("*", "x"), value, SFT_TABLE) is row for key in spelled_out(row.keys)), row


def test_the_spellings_of_supervised_training_act_only_there():
    theirs = ["optim.lr=0.5", "optim.init_lr_ratio=0.1", "engine.cp_size=2", "engine.param_offload=true", "engine=fsdp"]
    config = load_config(["trainer.supervised=true", "data.train_batch_size=7", *theirs])
    actor = config.actor_rollout_ref.actor
    assert (actor.optim.lr, actor.optim.lr_warmup_init, actor.layout.context) == (0.5, 0.05, 2)
    assert actor.fsdp_config.param_offload and actor.ppo_mini_batch_size == 7
    with pytest.raises(LockstepError, match=r"unknown key optim\.lr"):
        load_config(theirs)


def test_no_row_is_hidden_by_another_or_leads_nowhere():
    for row in TABLE:
        value = row.only[0] if row.only else "uv run --all-packages"
        assert any(answer_for(key.replace("*", "x"), value) is row for key in spelled_out(row.keys)), row
        for key in spelled_out(row.keys) if isinstance(row, Acts) else ():
            target = row.target(key).removesuffix(".*")
            assert is_known(target) or isinstance(answer_for(target, value), NoEffect | NotBuilt), target


@pytest.mark.parametrize("script", script_parameters(quick="grpo_trainer/run_qwen3_5_35b_megatron_lite.sh"))
def test_a_real_script_passes_the_checks_or_is_refused_for_what_is_not_built(script):
    lines = [*script.overrides, *overrides(script.corrections)]
    if refused := NOT_BUILT.get(script.name):
        with pytest.raises(LockstepError) as error:
            load_config(lines)
        problems = [line for line in str(error.value).splitlines() if not line.startswith("Refused")]
        assert refused in str(error.value)
        assert problems == (["data.train_batch_size must be at least 1, but got 0."] if "async" in script.needs else [])
    else:
        check_config(load_config(lines))
