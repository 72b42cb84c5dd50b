"""MXFP4 and block-FP8 files are read as the plain weights that they stand for."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from configs.errors import LockstepError
from configs.schema import ModelConfig
from tests.support.command import toy_settings
from tests.support.in_process import build_actor
from tests.support.inputs import inputs_with
from tests.support.models import load_plain, tiny_config, tiny_tokenizer
from tests.support.quantizing import FP8, MXFP4, save_quantized
from tests.support.sessions import config_with
from workers.model.loading import load_classifier, open_language_model
from workers.model.weights import quantized
from workers.training.export import export_model

PREDICTION_LAYER = {"model.layers.2.mlp.experts.0.up_proj.weight": torch.linspace(-1, 1, 512).view(16, 32)}


@pytest.fixture(params=["gpt_oss", "deepseek_v3"])
def folders(request, tmp_path):
    torch.manual_seed(0)
    config = tiny_config(request.param, intermediate_size=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    if request.param == "gpt_oss":
        return save_quantized(tmp_path / "source", tmp_path, MXFP4)
    return save_quantized(tmp_path / "source", tmp_path, FP8, PREDICTION_LAYER)


def test_every_weight_and_any_region_of_it_is_read_a_slice_at_a_time(folders, monkeypatch):
    monkeypatch.setattr(quantized, "_NUMBERS_AT_A_TIME", 100)
    opened, expected = (
        open_language_model(ModelConfig(str(folders[0]))),
        dict(load_plain(folders[1]).named_parameters()),
    )
    assert all(each.is_meta for each in opened.model.parameters())
    for name, blank in opened.model.named_parameters():
        assert torch.equal(opened.stored[blank].read().float(), expected.pop(name)), name
        region = tuple(slice(size // 3, size) for size in blank.shape)
        opened.stored[blank].copy_region(region, part := torch.empty(blank[region].shape))
        assert torch.equal(part, opened.stored[blank].read().float()[region]), name
    assert not expected


def test_mxfp4_is_read_as_transformers_reads_it():
    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(100, 140, (3, 10, 2)).byte()
    [weight] = quantized.plain_weights({"a_blocks": blocks, "a_scales": scales}, MXFP4).values()
    assert torch.equal(weight.read(), convert_moe_packed_tensors(blocks, scales))


def test_fp8_experts_that_are_stored_in_one_tensor_have_scales_of_their_own():
    values, scales = torch.ones(2, 9, 13).to(torch.float8_e4m3fn), torch.arange(8.0).view(2, 2, 2)
    [weight] = quantized.plain_weights({"a": values, "a_scale_inv": scales}, FP8).values()
    assert torch.equal(weight.read(), scales.repeat_interleave(8, 1).repeat_interleave(12, 2)[:, :9, :13])


def test_an_export_holds_plain_weights_under_their_own_names_and_says_so(folders, device, tmp_path):
    export_model(build_actor(device, config_with({"model.path": folders[0]})), tmp_path / "export", with_weights=True)
    exported, expected = (load_file(each / "model.safetensors") for each in (tmp_path / "export", folders[1]))
    torch.testing.assert_close(exported, expected, atol=0, rtol=0)
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert "quantization_config" not in config and config["dtype"] == "float32"


def test_a_reward_model_is_dequantized_too(reward_model, tmp_path):
    stored, plain = save_quantized(reward_model("decoder"), tmp_path, FP8)
    model = load_classifier(ModelConfig(str(stored)), "model_path", torch.float32)
    expected = load_plain(plain, transformers.AutoModelForSequenceClassification)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("no scales", "its scales, .*, are missing"),
        ("other blocks", "blocks of 4 x 4 need"),
        ("no config", "is in FP8"),
    ],
)
def test_files_that_do_not_say_how_to_read_them_are_refused(damage, message, tiny_model, tmp_path):
    folder, _ = save_quantized(tiny_model(), tmp_path, FP8)
    config = json.loads((folder / "config.json").read_text())
    if damage == "no scales":
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        del weights["model.layers.1.mlp.up_proj.weight_scale_inv"]
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    elif damage == "other blocks":
        config["quantization_config"]["weight_block_size"] = [4, 4]
    else:
        del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(LockstepError, match=rf"(?s)model\.path: cannot load the weights.*{message}"):
        open_language_model(ModelConfig(str(folder)))


def test_a_server_that_would_read_the_quantized_files_is_refused(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, save_quantized(tiny_model(), tmp_path, FP8)[0]) | {"rollout.name": "vllm"}
    assert inputs_with(config_with(settings)).train_rows
    with pytest.raises(
        LockstepError, match=r"is stored quantized, so vllm cannot start .* Remove .*rollout\.quantization"
    ):
        inputs_with(config_with(settings | {"rollout.quantization": "fp8"}))
