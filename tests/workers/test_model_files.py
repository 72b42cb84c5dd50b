"""What is decided from a model's config.json."""

import json

import pytest
import transformers

from configs.components import ModelSection
from configs.errors import LockstepError
from configs.schema import ModelConfig, RewardModelConfig, RolloutConfig
from reward.models.spec import RewardModelSpec
from tests.support.command import run_command, toy_settings
from tests.support.inputs import inputs_with
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.sessions import config_with
from workers.model.files import changes_for_servers

AWQ = {"quant_method": "awq", "bits": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def changes(folder, **overrides):
    return changes_for_servers(ModelConfig(str(folder), override_config=overrides), "model.path")


def test_servers_get_merged_and_derived_fields_and_no_others(tmp_path):
    tiny_config("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 5e5}).save_pretrained(tmp_path)
    assert changes(tmp_path) == {}
    assert changes(tmp_path, rope_scaling={"type": "yarn", "factor": 4.0}) == {
        "rope_parameters": {**YARN, "rope_theta": 5e5},
        "max_position_embeddings": 131072,
    }
    windowed = changes(tmp_path, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    assert windowed["layer_types"] == ["full_attention", "sliding_attention"]


def test_an_older_file_with_yarn_of_its_own(tmp_path):
    stored = {"model_type": "qwen2", "max_position_embeddings": 32768, "rope_theta": 5e5, "rope_scaling": YARN}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert changes(tmp_path) == {"max_position_embeddings": 131072}
    both = changes(tmp_path, rope_theta=1e6, rope_scaling={"factor": 2.0})
    assert both == {"rope_parameters": {**YARN, "factor": 2.0, "rope_theta": 1e6}, "max_position_embeddings": 65536}


def test_changes_to_a_multimodal_model_go_to_its_text_config(tmp_path):
    transformers.LlavaConfig(text_config=tiny_config("llama").to_dict()).save_pretrained(tmp_path)
    assert changes(tmp_path, text_config={"rope_scaling": YARN}) == {
        "text_config": {"rope_parameters": {**YARN, "rope_theta": 10000.0}, "max_position_embeddings": 131072}
    }


@pytest.mark.parametrize("role", ["model", "critic.model"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_quantized_model_is_refused_from_its_config_alone(role, is_nested, tiny_model, tmp_path):
    config = tiny_config("llama", quantization_config=AWQ)
    if is_nested:
        config = transformers.LlavaConfig(text_config=config.to_dict())
    config.save_pretrained(tmp_path / "awq")
    tiny_tokenizer().save_pretrained(tmp_path / "awq")
    settings = {**toy_settings(tmp_path, tiny_model()), f"{role}.path": tmp_path / "awq"}
    with pytest.raises(LockstepError, match=f"{role}.path: .*awq is quantized .* Give the unquantized model"):
        inputs_with(config_with(settings))


@pytest.mark.slow
def test_the_dry_run_refuses_a_quantized_policy(tmp_path):
    tiny_config("llama", quantization_config=AWQ).save_pretrained(tmp_path / "awq")
    settings = {**toy_settings(tmp_path, tmp_path / "awq"), "trainer.dry_run": True}
    run_command(tmp_path, settings, check=False).assert_refused("actor_rollout_ref.model.path", "is quantized")


def test_a_quantized_reward_model_needs_a_server(tmp_path):
    tiny_config("llama", quantization_config=AWQ).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    def read(engine):
        config = RewardModelConfig(model_path=str(tmp_path), rollout=RolloutConfig(name=engine))
        return RewardModelSpec.read(ModelSection("reward.reward_model", config))

    assert read("vllm").stop_ids == (1,)
    with pytest.raises(LockstepError, match=r"is quantized .* Set reward.reward_model.rollout.name to vllm"):
        read("embedded")
