"""What `model.mtp` turns on, and what is refused before a server starts."""

import json

import pytest
import torch
from safetensors.torch import save_file

from configs.checks import check_config
from configs.checks.engine import server_problems
from configs.errors import LockstepError
from configs.roles import engines_of
from rollout.engines.servers.drafts import check_drafts
from rollout.engines.servers.sglang import SGLang
from tests.support.command import run_warm, toy_settings
from tests.support.models import tiny_config
from tests.support.quantizing import FP8
from tests.support.sessions import config_with
from workers.model.files import load_model_config

ON = {"model.path": "org/model", "data.train_files": "t.jsonl", "model.mtp.enable_rollout": True}
VLLM = {"rollout.name": "vllm"}
SGLANG = {"rollout.name": "sglang"}
NGRAMS = {"model.mtp.method": "ngram"}


def checked(settings):
    config = config_with(ON | settings)
    check_config(config)
    return config


@pytest.mark.parametrize(
    ("settings", "is_on", "uses_layers", "warning"),
    [
        (VLLM, True, True, None),
        (SGLANG | {"model.mtp.enable": True, "model.mtp.enable_train": False}, True, True, None),
        (SGLANG | {"model.mtp.speculative_algorithm": "NGRAM"}, True, False, None),
        (NGRAMS | {"model.mtp.num_speculative_tokens": 4}, True, False, None),
        ({"model.mtp.enable": False}, False, False, "mtp.enable is false: actor_rollout_ref.model.mtp.enable_rollout"),
        (NGRAMS | {"model.mtp.enable_rollout": False, "model.mtp.enable": True}, False, False, "mtp.method"),
        (VLLM | {"model.mtp.speculative_algorithm": "NGRAM"}, True, True, "the engine is not sglang"),
        (SGLANG | {"model.mtp.num_speculative_tokens": 2}, True, True, "reads speculative_num_draft_tokens"),
        (SGLANG | NGRAMS | {"model.mtp.speculative_num_steps": 2}, True, False, "the drafts are n-grams"),
    ],
)
def test_which_drafts_the_keys_choose(settings, is_on, uses_layers, warning, caplog):
    [engine] = engines_of(checked(settings))
    assert (engine.mtp.is_on, engine.mtp.uses_draft_layers(engine.config.name)) == (is_on, uses_layers)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"method=mtp needs a server.*method=ngram"),
        (VLLM | {"model.mtp.enable_train": True}, "enable_train.*not trained"),
        (VLLM | {"critic.model.mtp.enable_rollout": True}, "critic.model.mtp.enable_rollout.*only the policy"),
        (VLLM | {"model.mtp.method": "eagle"}, "mtp.method"),
        (VLLM | {"rollout.pipeline_model_parallel_size": 2}, "not supported with pipeline stages"),
        (SGLANG | {"rollout.replay_top_p": True, "rollout.top_k": 9}, "returns none with drafts"),
        (SGLANG | {"actor.router_replay.mode": "R3"}, "R3 is not supported with drafts"),
        (SGLANG | {"model.mtp.speculative_num_steps": 5}, r"draft_tokens=4 does not fit.* Set it to 6\."),
        (SGLANG | {"model.mtp.speculative_eagle_topk": 2, "model.mtp.speculative_num_draft_tokens": 12}, "11 or less"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(LockstepError, match=message):
        checked(settings)


def test_sglang_runs_draft_layers_only_on_a_gpu():
    [engine] = engines_of(checked(SGLANG))
    assert not list(server_problems(engine, "cuda"))
    assert "method=mtp cannot run on a CPU" in next(server_problems(engine, "cpu"))


def test_sglang_offers_no_bucket_to_its_draft_layers():
    calls = [*SGLang().begin_update(asleep=False), *SGLang().load_bucket([{}])]
    assert [call.body["selector"] for call in calls] == ["target", "target"]


def check_files(folder, weight, settings=VLLM, is_sharded=False, **fields):
    tiny_config("glm4_moe", **{"num_nextn_predict_layers": 1, **fields}).save_pretrained(folder)
    if is_sharded:  # The shard is not there, as in a dry run on a model of the hub.
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {weight: "1.safetensors"}}))
    else:
        save_file({weight: torch.zeros(1)}, folder / "model.safetensors")
    policy = checked(settings | {"model.path": folder}).actor_rollout_ref
    check_drafts(policy.model, policy.rollout.name, load_model_config(policy.model, "path"))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_draft_layers_are_looked_for_in_the_files(is_sharded, tmp_path):
    for weight in ("mtp.fc.weight", "model.mtp_layers.0.input_proj.weight", "model.layers.2.eh_proj.weight"):
        check_files(tmp_path, weight, is_sharded=is_sharded)
    with pytest.raises(LockstepError, match="has none"):
        check_files(tmp_path, "model.layers.1.mlp.up_proj.weight", is_sharded=is_sharded)
    with pytest.raises(LockstepError, match="has none"):
        check_files(tmp_path, "model.layers.2.eh_proj.weight", is_sharded=is_sharded, num_nextn_predict_layers=0)
    with pytest.raises(LockstepError, match="is stored quantized"):
        check_files(tmp_path, "mtp.fc.weight", is_sharded=is_sharded, quantization_config=FP8)


def test_images_go_with_drafts_only_on_sglang(tmp_path):
    images = NGRAMS | {"model.use_images": True}
    check_files(tmp_path, "lm_head.weight", SGLANG | images)
    with pytest.raises(LockstepError, match="cannot go with images on vllm"):
        check_files(tmp_path, "lm_head.weight", VLLM | images)


def test_the_dry_run_refuses_a_checkpoint_without_draft_layers(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model("served")) | VLLM | {"model.mtp.enable_rollout": True}
    run_warm(tmp_path, settings | {"trainer.dry_run": True}, check=False).assert_refused("has none. Set")
