"""Adapters on one device, against peft's own model."""

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from configs.errors import LockstepError
from tests.support import plain
from tests.support.in_process import build_actor, build_critic
from tests.support.models import load_plain
from tests.support.sessions import config_with
from workers.batch import TokenBatch
from workers.cluster.device import Device
from workers.training.building import RoleSpec
from workers.training.export import export_adapter, export_model
from workers.training.losses import PolicyObjective, ValueObjective

PROMPTS, RESPONSES = [[2, 7, 8]] * 2, [[5, 6, 9], [10, 11, 12, 13]]
BATCH = TokenBatch.from_rows(PROMPTS, RESPONSES, [[1] * 3, [1] * 4], [0, 0])
PADDED, TARGETS = plain.Padded.of(PROMPTS, RESPONSES), np.linspace(-1, 2, 7)


def spec_of(folder, **settings):
    return RoleSpec(config_with({"model.path": folder, **settings}), 64, 0)


def log_probs_of(model):
    return plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0].detach()


def train(actor, spec):
    for _ in range(2):
        actor.update(
            [(BATCH, PolicyObjective(np.ones(7), spec.config.actor_rollout_ref.actor, TARGETS, None, None))], 0.02
        )


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "mixtral", "lfm2"])
def test_the_merged_model_differs_from_the_base_and_equals_the_trained_one(name, tiny_model, device, tmp_path):
    spec = spec_of(tiny_model(name), **{"model.lora_rank": 4, "model.lora_alpha": 6})
    actor, base = build_actor(device, spec), log_probs_of(load_plain(tiny_model(name)))

    def scores(forward):
        return np.concatenate([forward([BATCH.select(np.array([row]))]).scores for row in (0, 1)])

    np.testing.assert_allclose(scores(actor.forward), base, atol=1e-5)
    objective = PolicyObjective(np.ones(3), spec.config.actor_rollout_ref.actor, TARGETS[:3], None, None)
    for _ in range(2):
        actor.update([(BATCH.select(np.array([0])), objective)], 0.02)
    export_model(actor, tmp_path / "merged", True), export_adapter(actor, tmp_path / "adapter")
    np.testing.assert_allclose(scores(actor.forward_without_adapter), base, atol=1e-5)
    trained = scores(actor.forward)
    assert np.abs(trained - base.numpy()).max() > 0.05
    adapted = PeftModel.from_pretrained(load_plain(tiny_model(name)), tmp_path / "adapter").eval()
    for model in (load_plain(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(log_probs_of(model), trained, atol=1e-4)
    again = build_actor(device, spec_of(tiny_model(name), **{"model.lora_adapter_path": tmp_path / "adapter"}))
    np.testing.assert_allclose(scores(again.forward), trained, atol=1e-6)


def test_a_critics_adapter_holds_its_head(tiny_model, device, tmp_path):
    spec = spec_of(
        tiny_model(), **{"critic.model.lora_rank": 2, "critic.model.target_modules": "[q_proj,up_proj,c_fc]"}
    )
    critic, kind = build_critic(device, spec), transformers.AutoModelForTokenClassification
    for _ in range(3):
        critic.update([(BATCH, ValueObjective(np.ones(7), spec.config.critic, TARGETS, TARGETS))], 0.02)
    export_model(critic, tmp_path / "merged", True), export_adapter(critic, tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(kind.from_pretrained(tiny_model(), num_labels=1), tmp_path / "adapter").eval()
    again = build_critic(device, spec_of(tiny_model(), **{"critic.model.lora_adapter_path": tmp_path / "adapter"}))
    values = critic.forward([BATCH]).scores
    assert len(critic.network.adapter.layers) == 4 and np.ptp(values) > 0.1
    for model in (load_plain(tmp_path / "merged", kind), adapted):
        np.testing.assert_allclose(plain.values_of(model, PADDED)[PADDED.mask > 0].detach(), values, atol=1e-4)
    np.testing.assert_allclose(again.forward([BATCH]).scores, values, atol=1e-6)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_in_bf16_the_base_is_kept_as_narrow_as_its_files_and_never_rounded(stored, tiny_model, device, tmp_path):
    load_plain(tiny_model()).to(stored).save_pretrained(tmp_path)
    spec = spec_of(tmp_path, **{"model.lora_rank": 4, "model.exclude_modules": ".*mlp.*"})
    actor = build_actor(Device(device.torch_device, torch.bfloat16, device.mesh), spec)
    train(actor, spec)
    assert {(each.requires_grad, each.dtype) for each in actor.network.parameters()} == {
        (True, torch.float32),
        (False, stored),
    }
    base = dict(load_plain(tmp_path).named_parameters())
    for name, weight in actor.whole_weights(torch.float32):
        assert torch.equal(weight, base[name]) == ("self_attn" not in name), name


def test_an_adapter_that_peft_made_goes_on_training(tiny_model, device, tmp_path):
    config = LoraConfig(r=4, lora_alpha=3, use_rslora=True, init_lora_weights=False, target_modules=["v_proj"])
    theirs = get_peft_model(load_plain(tiny_model()), config).eval()
    theirs.save_pretrained(tmp_path)
    actor = build_actor(device, spec_of(tiny_model(), **{"model.lora_adapter_path": tmp_path}))
    np.testing.assert_allclose(actor.forward([BATCH]).scores, log_probs_of(theirs), atol=1e-4)
    with pytest.raises(LockstepError, match=r"v_proj.lora_B.weight does not fit"):
        build_actor(device, spec_of(tiny_model("qwen3"), **{"model.lora_adapter_path": tmp_path}))


@pytest.mark.parametrize(
    ("layers", "message"), [("[q_proj,lm_head]", "lm_head cannot take"), ("query", "names no layer")]
)
def test_layers_that_cannot_be_adapted_are_refused(layers, message, tiny_model, device):
    with pytest.raises(LockstepError, match=f"{message}.*down_proj, gate_proj"):
        build_actor(device, spec_of(tiny_model(), **{"model.lora_rank": 2, "model.target_modules": layers}))
