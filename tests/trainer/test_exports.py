"""An export is the base model with new weights, whether the run writes it or `trainer.export` does."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from configs.errors import LockstepError
from tests.support import plain
from tests.support.command import toy_settings
from tests.support.format_1 import write_other_model
from tests.support.in_process import InProcess, start_roles
from tests.support.inputs import inputs_with
from tests.support.models import EOS_IDS, VOCABULARY, load_plain, tiny_tokenizer
from tests.support.objectives import policy_sum, update_in_one_pass, value_sum
from tests.support.saving import saver_with
from tests.support.sessions import config_with
from trainer.checkpoints.exports.conversion import convert
from trainer.checkpoints.manifest import Progress
from trainer.data.stream import DataPosition
from trainer.learning.learner import LearnerState
from workers.decoding.requests import Request
from workers.decoding.weights import ActorReplica
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS, VALUES
from workers.training.buckets import BucketStream

BATCH = TokenBatch.of([[2, 7]], [[5, 6, 9]], [[1, 1, 1]], [0])
PADDED = plain.Padded.of([[2, 7]], [[5, 6, 9]])
TEXT = {"vocab_size": len(VOCABULARY) + 8, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.15}
TEXT |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
HYBRID = {**TEXT, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
CONFIGS = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen3_5": {"text_config": HYBRID, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": {**HYBRID, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
        "vision_config": QWEN_VISION,
    },
    "llama4": {
        "text_config": {**TEXT, "intermediate_size_mlp": 32, "num_local_experts": 2},
        "vision_config": {**VISION, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "glm4_moe": {**TEXT, **EXPERTS, "n_routed_experts": 4, "num_nextn_predict_layers": 1},
    "gemma2": {**TEXT, "attn_logit_softcapping": 0.5},
    "llama": {**TEXT, "tie_word_embeddings": True},
}
# Multi-token prediction, which transformers neither builds nor loads.
UNREAD = {"glm4_moe": "model.layers.2.eh_proj.weight", "qwen3_5": "mtp.fc.weight"}
SMALL_FILES = {
    "preprocessor_config.json": '{"size": 8}',
    "video_preprocessor_config.json": '{"fps": 2}',
    "chat_template.json": '{"chat_template": "of the processor"}',
    "processing_own.py": "# A processor's code.",
    "LICENSE": "Keep this.",
    "LICENCE": "And this.",
    "license.txt": "This too.",
    "special_tokens_map.json": "{}",
    "added_tokens.json": "{}",
}


def saved_base(model_type, folder):
    """In bf16, and with the advice on sampling that most models come with."""
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    is_wrapper = "text_config" in CONFIGS[model_type]
    loader = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.bfloat16)
    model.generation_config.update(do_sample=True, repetition_penalty=1.3, no_repeat_ngram_size=1, eos_token_id=4)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if model_type in UNREAD:
        tensors = tensors_in(folder) | {UNREAD[model_type]: torch.randn(32, 64).bfloat16()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, text in SMALL_FILES.items():
        (folder / name).write_text(text)
    (folder / "trainer_state.json").write_text("{}")
    return folder


def tensors_in(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
    return tensors


class Run:
    """One update of each role."""

    def __init__(self, root, base, device, **settings):
        self.config = config_with({**toy_settings(root, base), "algorithm.adv_estimator": "grpo", **settings})
        self.inputs = inputs_with(self.config)
        self.roles = start_roles(self.config, InProcess(device))
        self.saver = saver_with(self.config, self.inputs.renderer.tokenizer)
        self.actor = self.roles.actor.shards.shard
        targets = np.arange(3.0)
        update_in_one_pass(self.actor, policy_sum(BATCH, self.config.actor_rollout_ref.actor, targets), 0.01)
        if critic := self.roles.critic:
            update_in_one_pass(critic.shards.shard, value_sum(BATCH, self.config.critic, targets, targets), 0.01)

    def save(self, step=1, exports=True):
        progress = Progress(step, DataPosition(1, 6), LearnerState(0.7, {}), {})
        self.saver.save(progress, self.roles, exports_actor=exports)
        self.saver.wait()
        return self.config.trainer.run_folder / f"global_step_{step}"


@pytest.mark.parametrize(
    ("model_type", "rank"),
    [("gemma3", 0), ("qwen3_5", 0), ("glm4_moe", 0), ("glm4_moe", 2), ("llama4", 0), ("qwen3_5_moe", 2)],
)
def test_an_export_has_the_bases_type_tensors_and_files(model_type, rank, device, tmp_path):
    base = saved_base(model_type, tmp_path / "base")
    stored, run = tensors_in(base), Run(tmp_path, base, device, **{"model.lora_rank": rank})
    assert run.roles.actor.fast_paths.packing == (model_type != "llama4")
    moved = base.rename(tmp_path / "moved")
    export, without_weights = run.save(1) / "actor/huggingface", run.save(2, exports=False)

    assert {name: (export / name).read_text() for name in SMALL_FILES if (export / name).exists()} == SMALL_FILES
    assert not (export / "trainer_state.json").exists()
    config = (export / "config.json").read_text()
    assert json.loads(config) == json.loads((moved / "config.json").read_text().replace("bfloat16", "float32"))
    exported = tensors_in(export)
    assert exported.keys() == stored.keys()
    changed = {name for name in stored if not torch.equal(exported[name], stored[name].float())}
    assert not [name for name in changed if "vis" in name or "projector" in name or name in UNREAD.values()]
    assert any("expert" in name for name in changed) == any("expert" in name for name in stored)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert model.dtype == torch.float32 and not report["missing_keys"]
    log_probs = plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0].detach()
    np.testing.assert_allclose(log_probs, run.actor.forward([BATCH]).outputs[LOG_PROBS], atol=1e-4)
    served = dict(BucketStream(device, run.actor, "float32", 1e9, True, False).next())
    assert changed <= served.keys() <= stored.keys()

    with pytest.raises(LockstepError, match="needs its base model"):
        convert(without_weights, "actor", tmp_path / "later", "float32", None, False)
    convert(without_weights, "actor", tmp_path / "later", "float32", str(moved), False)
    torch.testing.assert_close(tensors_in(tmp_path / "later"), exported, atol=0, rtol=0)
    assert {each.name for each in (tmp_path / "later").iterdir()} == {each.name for each in export.iterdir()}
    assert json.loads((tmp_path / "later/config.json").read_text()) == json.loads(config)
    if not rank:  # The run's own export stands in for the base.
        convert(export.parents[1], "actor", tmp_path / "narrow", "bfloat16", None, False)
        narrow = {name: tensor.bfloat16() for name, tensor in exported.items()}
        torch.testing.assert_close(tensors_in(tmp_path / "narrow"), narrow, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "role", "rank"), [("llama", "actor", 2), ("llama", "critic", 2), ("glm4_moe", "actor", 0)]
)
def test_a_base_of_the_same_shape_with_other_weights_is_refused(model_type, role, rank, device, tmp_path):
    base = saved_base(model_type, tmp_path / "base")
    settings = {"model.lora_rank": rank}
    if role == "critic":
        settings = {"algorithm.adv_estimator": "gae", "critic.model.lora_rank": rank}
    folder = Run(tmp_path, base, device, **settings).save(exports=bool(rank))
    own = shutil.copytree(base, tmp_path / "own")
    write_other_model(base, tmp_path / "other")
    write_other_model(base, base)
    for given in (str(tmp_path / "other"), None):
        with pytest.raises(LockstepError, match="holds other weights than"):
            convert(folder, role, tmp_path / "out", "float32", given, False)
    assert convert(folder, role, tmp_path / "out", "float32", str(own), False) == 1


def test_a_base_in_several_files_with_other_names(device, tmp_path):
    base = saved_base("llama", tmp_path / "base")
    stored = {name.removeprefix("model."): tensor for name, tensor in tensors_in(base).items()}
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate([*stored, "extra.weight"])}
    stored["extra.weight"] = torch.ones(3)
    (base / "model.safetensors").unlink()
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, base / file, {"format": "pt"})
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    export = Run(tmp_path, base, device).save() / "actor/huggingface"
    assert tensors_in(export).keys() == stored.keys() and not list(export.glob("*.index.json"))
    model = load_plain(export)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_layers_that_were_cut_off_stay_off_and_another_base_is_refused(device, tmp_path):
    base = saved_base("glm4_moe", tmp_path / "base")
    run = Run(tmp_path, base, device, **{"+actor_rollout_ref.model.override_config.num_hidden_layers": 1})
    export = run.save() / "actor/huggingface"
    assert {name.split(".")[2] for name in tensors_in(export) if ".layers." in name} == {"0"}
    assert transformers.AutoConfig.from_pretrained(export).num_nextn_predict_layers == 0
    other = str(saved_base("llama", tmp_path / "other"))
    with pytest.raises(LockstepError, match="is a llama model"):
        convert(export.parents[1], "actor", tmp_path / "out", "float32", other, False)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_critic_inside_a_wrapper_is_exported_with_the_tower(rank, device, tmp_path):
    settings = {"algorithm.adv_estimator": "gae", "critic.checkpoint.save_contents": "[model,hf_model]"}
    base = saved_base("qwen3_5", tmp_path / "base")
    run = Run(tmp_path, base, device, **settings, **{"critic.model.lora_rank": rank})
    folder, values = run.save(), run.roles.critic.shards.shard.forward([BATCH]).outputs[VALUES]
    convert(folder, "critic", tmp_path / "later", "float32", None, False)
    for export in (folder / "critic/huggingface", tmp_path / "later"):
        model, report = transformers.AutoModelForTokenClassification.from_pretrained(export, output_loading_info=True)
        assert not any(report.values()) and np.ptp(values) > 0.01
        np.testing.assert_allclose(plain.values_of(model, PADDED)[PADDED.mask > 0].detach(), values, atol=1e-4)


def test_a_model_with_its_own_code(device, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = saved_base("llama", tmp_path / "base")
    (base / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own", "architectures": ["OwnModel"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (base / "config.json").write_text(json.dumps(config))
    folder = Run(tmp_path, base, device, **{"model.trust_remote_code": True}).save(exports=False)
    shutil.rmtree(base)
    convert(folder, "actor", tmp_path / "later", "float32", None, True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "later", trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and (tmp_path / "later/own.py").exists()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"+data.apply_chat_template_kwargs.speaker": "bard", "data.max_response_length": 30}),
        ("llama", {"model.custom_chat_template": "'{{ messages[0].content }}:'", "rollout.repetition_penalty": 1.7}),
    ],
)
def test_with_no_further_arguments_an_export_replies_as_in_validation(model_type, settings, device, tmp_path):
    run = Run(tmp_path, saved_base(model_type, tmp_path / "base"), device, **settings)
    export, plan = run.save() / "actor/huggingface", run.inputs.val_plan
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    replica = ActorReplica(device, run.actor, run.config.actor_rollout_ref.rollout)
    replica.load_weights()
    for row in run.inputs.train_rows:
        prompt = run.inputs.renderer.whole_ids(row)
        reply = replica.submit(Request(tuple(prompt), plan.sampling, run.config.data.max_response_length, 0))
        replica.serve()
        inputs = tokenizer.apply_chat_template(row.messages, add_generation_prompt=True, return_tensors="pt")
        assert model.generate(**inputs)[0].tolist() == [*prompt, *reply.result(0).token_ids]
    assert model.generation_config.eos_token_id == EOS_IDS
    assert not (export / "chat_template.json").exists()  # A processor would prefer the base's to the run's.


def test_an_export_samples_as_validation_did(device, tmp_path):
    run = Run(tmp_path, saved_base("llama", tmp_path / "base"), device, **{"rollout.val_kwargs.temperature": 0.6})
    stored = transformers.GenerationConfig.from_pretrained(run.save() / "actor/huggingface")
    assert (stored.do_sample, stored.temperature, stored.top_k, stored.top_p) == (True, 0.6, 0, 1.0)
