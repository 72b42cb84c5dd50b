"""Models open on meta, and a rank reads its own slices of the files."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from configs.errors import LockstepError
from configs.schema import ModelConfig
from tests.support.command import run_command, toy_settings
from tests.support.models import ARCHITECTURES, load_plain, tiny_config, tiny_tokenizer
from workers.model.loading import open_language_model


def assert_opens_as_transformers_loads(folder):
    opened, expected = open_language_model(ModelConfig(str(folder))), load_plain(folder)
    assert all(each.is_meta for each in opened.model.parameters())
    read = {name: opened.stored[each].read().float() for name, each in opened.model.named_parameters()}
    torch.testing.assert_close(read, dict(expected.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(opened.model.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)
    for name, blank in opened.model.named_parameters():
        region = tuple(slice(size // 3, size) for size in blank.shape)
        opened.stored[blank].copy_region(region, part := torch.empty(blank[region].shape))
        assert torch.equal(part, read[name][region]), name
    return opened


def edit_weights(folder, edit):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_weight_and_any_region_of_it_is_what_transformers_loads(name, tiny_model):
    assert_opens_as_transformers_loads(tiny_model(name))


def test_experts_in_several_files_of_mixed_dtypes_are_fused_in_order_and_never_rounded(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral", num_local_experts=12)).bfloat16()
    model.model.norm.weight.data = torch.randn(32)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    opened = assert_opens_as_transformers_loads(tmp_path)
    assert {each.dtype for each in opened.stored.values()} == {torch.float32, torch.bfloat16}


def test_stored_buffers_and_a_pickled_checkpoint(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 32, "moe_intermediate_size": 8, "n_routed_experts": 4}
    model = transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**sizes))
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    model.save_pretrained(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    opened = assert_opens_as_transformers_loads(tmp_path)
    assert torch.equal(opened.model.model.layers[1].mlp.gate.e_score_correction_bias, bias)


@pytest.mark.parametrize("stored_head", ["equal", "different", "alone"])
def test_a_tied_head_that_is_in_the_files_is_tied_unless_it_differs(stored_head, tmp_path):
    def store_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + (stored_head == "different")
        if stored_head == "alone":
            del weights["model.embed_tokens.weight"]

    transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).save_pretrained(tmp_path)
    edit_weights(tmp_path, store_head)
    model = assert_opens_as_transformers_loads(tmp_path).model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored_head != "different")


@pytest.mark.parametrize("damage", ["an expert is missing", "a weight has another shape"])
def test_files_that_do_not_fit_the_config_are_refused(damage, tmp_path):
    def damaged(weights):
        if damage == "an expert is missing":
            for name in [name for name in weights if "layers.1.block_sparse_moe.experts.3." in name]:
                del weights[name]
        else:
            weights["model.norm.weight"] = torch.ones(64)

    transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral")).save_pretrained(tmp_path)
    edit_weights(tmp_path, damaged)
    with pytest.raises(LockstepError, match=r"actor_rollout_ref\.model\.path: cannot load the weights"):
        open_language_model(ModelConfig(str(tmp_path)))


def test_quantized_files_are_never_read_as_plain_numbers(tmp_path):
    tiny_config("llama", quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    with pytest.raises(LockstepError, match="is quantized"):
        open_language_model(ModelConfig(str(tmp_path)))


WATCH = """
import os, pathlib, re, threading, time

def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

def watch():
    from workers.cluster.devices import host

    join, hold, peak = host.DeviceHost._join, host.DeviceHost.host, [0, 0]

    def sample():
        while True:
            peak[1] = max(peak[1], private_bytes())
            time.sleep(0.002)

    def join_and_sample(self, *args):
        device = join(self, *args)
        import workers.roles.handles, transformers.models.qwen3_moe.modeling_qwen3_moe
        peak[:] = private_bytes(), 0
        threading.Thread(target=sample, daemon=True).start()
        return device

    async def hold_and_report(self, name, *args):
        await hold(self, name, *args)
        if name == "actor":
            pathlib.Path(f"growth-{self._rank}").write_text(str(peak[1] - peak[0]))

    host.DeviceHost._join, host.DeviceHost.host = join_and_sample, hold_and_report
"""


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "mixed"])
def test_on_four_ranks_no_rank_grows_by_more_than_two_fifths_of_a_mixture_of_experts(stored, tmp_path):
    """Through the command, with the start-up checks. A rank's own fp32 master weights are a quarter of the model."""
    sizes = {"vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4, "head_dim": 64}
    sizes |= {"num_key_value_heads": 2, "num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    size = 4 * model.num_parameters()
    model.to(torch.float32 if stored == "float32" else torch.bfloat16)
    if stored == "mixed":
        model.model.norm.float()
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "watcher.py").write_text(WATCH)
    settings = toy_settings(tmp_path, tmp_path / "model", rows=1) | {"trainer.n_gpus_per_node": 4, "rollout.n": 1}
    settings |= {"trainer.val_only": True, "data.val_files": tmp_path / "train.jsonl", "data.max_response_length": 2}
    plan = run_command(tmp_path, settings | {"trainer.dry_run": True}).output
    settings["ray_kwargs.ray_init.runtime_env.worker_process_setup_hook"] = "watcher.watch"
    run_command(tmp_path, settings, PYTHONPATH=f"{tmp_path}:{Path(__file__).parents[2]}")
    shares = [int((tmp_path / f"growth-{rank}").read_text()) / size for rank in range(4)]
    print(f"{stored}: {size / 2**20:.0f} MiB in fp32; the ranks grew by", *(f"{share:.2f}" for share in shares))
    assert min(shares) > 0.2 and max(shares) <= 0.4
    estimated = (float(re.search(r"loading +([\d.]+) GiB", plan)[1]) - 0.6) * 2**30 / size  # Less the idle process.
    assert estimated == pytest.approx(max(shares), abs=0.1)
