"""Adapters on one device, against peft's own model."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from configs.errors import LockstepError
from tests.support import plain
from tests.support.command import toy_settings
from tests.support.in_process import build_actor, build_critic
from tests.support.inputs import inputs_with
from tests.support.models import load_plain, tiny_config
from tests.support.objectives import policy_sum, update_in_one_pass, value_sum
from tests.support.saving import save_shard
from tests.support.sessions import config_with
from workers.cluster.devices.device import Device
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS, VALUES
from workers.training import storage
from workers.training.buckets import BucketStream
from workers.training.export import export_adapter, export_model

PROMPTS, RESPONSES = [[2, 7, 8]] * 2, [[5, 6, 9], [10, 11, 12, 13]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * 3, [1] * 4], [0, 0])
PADDED, TARGETS = plain.Padded.of(PROMPTS, RESPONSES), np.linspace(-1, 2, 7)


def config_of(folder, **settings):
    return config_with({"model.path": folder, **settings})


def log_probs_of(model):
    return plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0].detach()


def train(actor, config):
    for _ in range(2):
        update_in_one_pass(actor, policy_sum(BATCH, config.actor_rollout_ref.actor, TARGETS), 0.02)


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5", "nemotron_h", "deepseek_v3", "jamba")]


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "mixtral", "lfm2", *SLOW])
def test_the_merged_model_differs_from_the_base_and_equals_the_trained_one(name, tiny_model, device, tmp_path):
    left_out = {"model.exclude_modules": "[out_proj]"} if name == "nemotron_h" else {}  # peft refuses it.
    config = config_of(tiny_model(name), **{"model.lora_rank": 4, "model.lora_alpha": 6}, **left_out)
    actor, base = build_actor(device, config), log_probs_of(load_plain(tiny_model(name)))

    def scores(forward):
        return np.concatenate([forward([BATCH.select(np.array([row]))]).outputs[LOG_PROBS] for row in (0, 1)])

    np.testing.assert_allclose(scores(actor.forward), base, atol=1e-5)
    prepared = policy_sum(BATCH.select(np.array([0])), config.actor_rollout_ref.actor, TARGETS[:3])
    for _ in range(2):
        update_in_one_pass(actor, prepared, 0.02)
    export_model(actor, tmp_path / "merged", True), export_adapter(actor, tmp_path / "adapter")
    np.testing.assert_allclose(scores(actor.forward_without_adapter), base, atol=1e-5)
    trained = scores(actor.forward)
    assert np.abs(trained - base.numpy()).max() > 0.05
    adapted = PeftModel.from_pretrained(load_plain(tiny_model(name)), tmp_path / "adapter").eval()
    for model in (load_plain(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(log_probs_of(model), trained, atol=1e-4)
    again = build_actor(device, config_of(tiny_model(name), **{"model.lora_adapter_path": tmp_path / "adapter"}))
    np.testing.assert_allclose(scores(again.forward), trained, atol=1e-6)


def test_a_critics_adapter_holds_its_head(tiny_model, device, tmp_path):
    config = config_of(tiny_model(), **{"critic.model.lora_rank": 2, "critic.model.target_modules": "[q_proj,up_proj]"})
    critic, kind = build_critic(device, config), transformers.AutoModelForTokenClassification
    for _ in range(3):
        update_in_one_pass(critic, value_sum(BATCH, config.critic, TARGETS, TARGETS), 0.02)
    export_model(critic, tmp_path / "merged", True), export_adapter(critic, tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(kind.from_pretrained(tiny_model(), num_labels=1), tmp_path / "adapter").eval()
    again = build_critic(device, config_of(tiny_model(), **{"critic.model.lora_adapter_path": tmp_path / "adapter"}))
    values = critic.forward([BATCH]).outputs[VALUES]
    assert len(critic.network.adapter.layers) == 4 and np.ptp(values) > 0.1
    for model in (load_plain(tmp_path / "merged", kind), adapted):
        np.testing.assert_allclose(plain.values_of(model, PADDED)[PADDED.mask > 0].detach(), values, atol=1e-4)
    np.testing.assert_allclose(again.forward([BATCH]).outputs[VALUES], values, atol=1e-6)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_in_bf16_the_base_is_kept_as_narrow_as_its_files_and_never_rounded(stored, tiny_model, device, tmp_path):
    load_plain(tiny_model()).to(stored).save_pretrained(tmp_path)
    config = config_of(tmp_path, **{"model.lora_rank": 4, "model.exclude_modules": ".*mlp.*"})
    actor = build_actor(Device(device.torch_device, torch.bfloat16, device.mesh), config)
    train(actor, config)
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
    actor = build_actor(device, config_of(tiny_model(), **{"model.lora_adapter_path": tmp_path}))
    np.testing.assert_allclose(actor.forward([BATCH]).outputs[LOG_PROBS], log_probs_of(theirs), atol=1e-4)
    with pytest.raises(LockstepError, match=r"v_proj.lora_B.weight does not fit"):
        build_actor(device, config_of(tiny_model("qwen3"), **{"model.lora_adapter_path": tmp_path}))


@pytest.mark.parametrize(
    ("name", "layers", "excluded", "message"),
    [
        ("llama", "[q_proj,lm_head]", None, "lm_head cannot take.*down_proj, gate_proj"),
        ("llama", "query", None, "query names no layer.*down_proj, gate_proj"),
        ("llama", "[q_proj,c_fc]", None, "c_fc names no layer"),
        ("llama", "[q_proj]", "self_attn.q_proj", "no layer is left"),
        ("llama", "'*_proj'", None, "is no regular expression"),
        ("mixtral", "[q_proj,up_proj]", None, "one weight, .*experts.gate_up_proj. Adapt both or neither"),
        ("mixtral", "all-linear", "[w1]", "Adapt both or neither"),
        ("mixtral", "[gate]", None, "gate cannot take"),
    ],
)
@pytest.mark.parametrize("role", ["model", "critic.model"])
def test_targets_are_refused_from_the_config_alone(role, name, layers, excluded, message, tiny_model, tmp_path):
    shutil.copytree(tiny_model(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    lora = {f"{role}.lora_rank": 2, f"{role}.target_modules": layers, f"{role}.exclude_modules": excluded}
    message = message.replace("lm_head cannot take", "lm_head names no layer") if "critic" in role else message
    with pytest.raises(LockstepError, match=f"{role}.target_modules: .*{message}"):
        inputs_with(config_with(toy_settings(tmp_path, tmp_path / "model") | lora))


def saved_experts(model_type, folder):
    sizes = {name: getattr(tiny_config("llama"), name) for name in ("vocab_size", "hidden_size", "initializer_range")}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"intermediate_size": 24, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
    sizes |= {"num_experts" if "qwen" in model_type else "num_local_experts": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "layers", "changed"),
    [
        ("qwen3_moe", "[q_proj,v_proj,gate_proj,up_proj,down_proj]", {"q_proj", "v_proj", "gate_up_proj", "down_proj"}),
        ("qwen3_moe", r"'.*experts\.\d+\.down_proj'", {"down_proj"}),
        ("gpt_oss", "[experts]", {"gate_up_proj", "down_proj"}),  # Its experts are transposed, and have biases.
    ],
)
def test_fused_experts_train_as_in_peft(model_type, layers, changed, device, tmp_path):
    folder = saved_experts(model_type, tmp_path / "base")
    settings = {"model.lora_rank": 4, "model.target_modules": layers, "actor.optim.clip_grad": 1e9}
    config = config_of(folder, **settings)
    actor, base, batch = build_actor(device, config), load_plain(folder), BATCH.select(np.array([1]))
    prepared = policy_sum(batch, config.actor_rollout_ref.actor, TARGETS[3:])
    update_in_one_pass(actor, prepared, 0.02)
    export_model(actor, tmp_path / "merged", True), export_adapter(actor, tmp_path / "adapter")
    merged = load_plain(tmp_path / "merged")
    moved = [name for name, each in merged.named_parameters() if not torch.equal(each, base.get_parameter(name))]
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in moved} == changed
    np.testing.assert_allclose(
        actor.forward_without_adapter([batch]).outputs[LOG_PROBS], log_probs_of(base)[3:], atol=1e-4
    )
    again = build_actor(device, config_of(folder, **{"model.lora_adapter_path": tmp_path / "adapter"}))
    for each in (actor, again):
        np.testing.assert_allclose(each.forward([batch]).outputs[LOG_PROBS], log_probs_of(merged)[3:], atol=1e-4)
    served = dict(BucketStream(device, actor, "float32", 1e9, True, False).next())
    torch.testing.assert_close(served, load_file(tmp_path / "merged/model.safetensors"), atol=0, rtol=0)
    assert served.keys() == load_file(folder / "model.safetensors").keys()

    theirs = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    log_probs = plain.log_probs_and_entropy(theirs, PADDED)[0][PADDED.mask > 0][3:]
    np.testing.assert_allclose(log_probs.detach(), log_probs_of(merged)[3:], atol=1e-4)
    (-log_probs * torch.tensor(TARGETS[3:])).sum().backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in theirs.parameters() if each.requires_grad])
    assert update_in_one_pass(actor, prepared, 0.02).grad_norm == pytest.approx(norm.item(), rel=1e-4)


def test_a_state_without_the_experts_matrices_resumes(tiny_model, device, tmp_path):
    config = config_of(tiny_model("mixtral"), **{"model.lora_rank": 2, "model.exclude_modules": "[experts]"})
    before = build_actor(device, config)
    train(before, config)
    save_shard(before, tmp_path, ["model", "optimizer"])
    after = build_actor(device, config_of(tiny_model("mixtral"), **{"model.lora_rank": 2}))
    storage.load_state(after, tmp_path, ["model", "optimizer"])
    assert after.network.adapter.experts and not before.network.adapter.experts
    np.testing.assert_allclose(
        after.forward([BATCH]).outputs[LOG_PROBS], before.forward([BATCH]).outputs[LOG_PROBS], atol=1e-6
    )
    train(after, config)
    save_shard(after, tmp_path / "later", ["model"])
    resumed = build_actor(device, config_of(tiny_model("mixtral"), **{"model.lora_rank": 2}))
    storage.load_state(resumed, tmp_path / "later", ["model"])
    np.testing.assert_array_equal(
        resumed.forward([BATCH]).outputs[LOG_PROBS], after.forward([BATCH]).outputs[LOG_PROBS]
    )
