"""The parts of the memory estimate that the measured runs do not reach."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from configs.replicas import PoolShape
from tests.support.in_process import build_actor
from tests.support.models import tiny_config
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.sessions import config_with
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.memory import Workload, estimate
from trainer.preflight.shapes import ModelShape
from trainer.preflight.shortfalls import shortfalls
from workers.tokens.batch import TokenBatch

GPUS = Hardware("cuda", "bfloat16", 80 * GIB, PoolShape(1, 8, "trainer"))
GRPO = {"algorithm.adv_estimator": "grpo"}
REAL_HEADS = {
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": {"mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 1, "chunk_size": 128},
}


@pytest.fixture(scope="module")
def seven_billion():
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    return ModelShape.of(transformers.Qwen2Config(vocab_size=152064, num_hidden_layers=28, **sizes))


def phases(shape, hardware, settings, prompt=512, response=512):
    config = config_with(GRPO | {"data.max_response_length": response} | settings)
    workload = Workload({"actor": shape}, prompt, prompt, prompt + response)
    return {phase.name: phase.bytes for phase in estimate(config, workload, hardware)}


def allocated_at_peak(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    changes = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).max()


def assert_an_update_is_estimated(model_config, settings, device, dtype):
    """Of one sequence of 1,000 tokens."""
    settings = settings | {"actor.ppo_micro_batch_size_per_gpu": 1}
    config = config_with(settings)
    actor = build_actor(dataclasses.replace(device, dtype=getattr(torch, dtype)), config, 1000)
    batch, ones = TokenBatch.of([[5] * 990], [[6] * 10], [[1] * 10], [0]), np.ones(10)
    prepared = policy_sum(batch, config.actor_rollout_ref.actor, ones)
    measured = allocated_at_peak(lambda: update_in_one_pass(actor, prepared, 0.0))
    hardware = Hardware("cpu", dtype, 8 * GIB, PoolShape(1, 1, "trainer"))
    estimated = phases(ModelShape.of(model_config), hardware, settings, 990, 10)
    assert estimated["actor update"] - estimated["loading"] == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("recomputes", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_eager_attentions_scores_are_counted_as_torch_allocates_them(dtype, recomputes, tiny_model, device):
    settings = {"model.path": tiny_model("gemma2"), "model.enable_gradient_checkpointing": recomputes}
    settings |= {"model.use_remove_padding": False}
    assert_an_update_is_estimated(tiny_config("gemma2"), settings, device, dtype)


@pytest.mark.parametrize("recomputes", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", REAL_HEADS)
def test_a_scans_activations_are_counted_as_torch_allocates_them(name, recomputes, device, tmp_path):
    transformers.AutoModelForCausalLM.from_config(tiny_config(name, **REAL_HEADS[name])).save_pretrained(tmp_path)
    settings = {"model.path": tmp_path, "model.enable_gradient_checkpointing": recomputes}
    assert_an_update_is_estimated(tiny_config(name, **REAL_HEADS[name]), settings, device, "float32")


def test_a_model_with_sinks_holds_scores_only_on_the_plain_path():
    sinks = ModelShape.of(transformers.GptOssConfig(num_hidden_layers=2, num_local_experts=4))
    packed, plain = (phases(sinks, GPUS, {"model.use_remove_padding": packs}, 16000) for packs in (True, False))
    assert plain["actor update"] - packed["actor update"] > 64 * 16000**2 * 4
    assert not ModelShape.of(tiny_config("llama")).is_eager


def test_latent_attention_is_cached_expanded_by_the_embedded_engine_and_not_by_a_server():
    shape = ModelShape.of(tiny_config("deepseek_v3"))
    assert (shape.cached_per_token, shape.served_per_token) == (2 * 2 * 4 * 16, 2 * (16 + 8))


def test_a_sync_holds_the_servers_weights_and_three_buckets_and_smaller_ones_are_advised(seven_billion):
    server = {"rollout.name": "vllm", "rollout.gpu_memory_utilization": 0.55}
    key = "rollout.checkpoint_engine.update_weights_bucket_megabytes"
    small, large = (phases(seven_billion, GPUS, server | {key: size}) for size in (2048, 4096))
    assert large["weight sync"] - small["weight sync"] == pytest.approx(3 * 2 * GIB)
    assert small["weight sync"] > seven_billion.parameters * (2 + 12 / 8) + 3 * 2 * GIB
    tight = dataclasses.replace(GPUS, memory=small["weight sync"] - GIB)
    advice = "\n".join(shortfalls(config_with(GRPO | server), Workload({"actor": seven_billion}, 9, 9, 600), tight))
    assert "The weight sync needs" in advice and "update_weights_bucket_megabytes=1024" in advice
    apart = phases(seven_billion, GPUS, server | {"rollout.enable_resource_pool": True})
    assert {"weight sync (sending)", "weight sync (receiving)"} < apart.keys()


def test_a_server_that_no_node_can_hold_is_advised_to_span_nodes():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    shape = ModelShape.of(transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=126, **sizes))
    config = config_with(GRPO | {"rollout.name": "vllm", "rollout.gpu_memory_utilization": 0.7})

    def advice(nodes):
        cluster = dataclasses.replace(GPUS, pool=PoolShape(nodes, 8, "trainer"))
        found = shortfalls(config, Workload({"actor": shape}, 9, 9, 600), cluster)
        return next(each for each in found if each.startswith("The generation"))

    assert "with: actor_rollout_ref.rollout.tensor_model_parallel_size=16" in advice(64)
    assert "tensor_model_parallel_size=16" not in advice(63)


def test_graphs_round_rows_and_lengths_up_by_half_each(seven_billion):
    def cache(settings):
        sizes = {"rollout.max_num_seqs": 129, "rollout.n": 129, **settings}
        longer, shorter = (phases(seven_billion, GPUS, sizes, 1, length)["generation"] for length in (4097, 2049))
        return longer - shorter

    assert cache({}) / cache({"rollout.enforce_eager": True}) == pytest.approx((192 / 129) * (3072 / 2048))


def test_a_run_that_only_evaluates_holds_the_actors_weights_in_fp32_and_no_moments(seven_billion):
    evaluating, training = (phases(seven_billion, GPUS, {"trainer.val_only": only}) for only in (True, False))
    assert evaluating["loading"] - 1.5 * GIB == pytest.approx(4 * seven_billion.parameters / 8)
    assert training["weight sync"] - evaluating["weight sync"] == pytest.approx(8 * seven_billion.parameters / 8)


def test_a_reference_that_does_not_pack_holds_padded_rows_up_to_its_budget(seven_billion):
    def reference_pass(settings):
        config = config_with(GRPO | {"actor.use_kl_loss": True} | settings)
        workload = Workload(dict.fromkeys(["actor", "reference"], seven_billion), 512, 512, 1024)
        return next(phase.bytes for phase in estimate(config, workload, GPUS) if phase.name == "reference pass")

    padded, one_row = {"model.use_remove_padding": False}, {"ref.log_prob_micro_batch_size_per_gpu": 1}
    assert reference_pass(padded | one_row) == reference_pass(one_row) < reference_pass({}) <= reference_pass(padded)


def test_a_hybrid_caches_keys_for_its_attention_layers_and_a_state_for_the_others():
    shape = ModelShape.of(transformers.Qwen3_5TextConfig())
    assert (shape.cached_per_token, shape.states.numbers) == (2 * 8 * 4 * 256, 24 * 32 * 128 * 128)
    stateless = dataclasses.replace(shape, states=shape.states._replace(layers=0))
    added = phases(shape, GPUS, {})["generation"] - phases(stateless, GPUS, {})["generation"]
    assert added > 256 * shape.states.numbers * 4


@pytest.mark.parametrize("recomputes", [True, False])
def test_the_experts_activations_are_counted_as_torch_allocates_them(recomputes, device, tmp_path):
    """The weights are few, since AdamW makes its moments only after the first update's activations are freed."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 8, "num_experts": 10, "num_experts_per_tok": 8}
    config = tiny_config("qwen3_moe", num_hidden_layers=4, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    settings = {"model.path": tmp_path, "model.enable_gradient_checkpointing": recomputes}
    assert_an_update_is_estimated(transformers.AutoConfig.from_pretrained(tmp_path), settings, device, "float32")


def test_ep_divides_the_experts_that_a_rank_computes_with_and_tp_does_not():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=4)
    shape, experts = ModelShape.of(config), 128 * 3 * 2048 * 768
    assert (shape.in_experts, shape.expert_layers) == (4 * experts, 4)
    short = {"actor.ppo_max_token_len_per_gpu": 16}
    whole, by_tp, by_ep = (
        phases(shape, GPUS, short | {f"actor.{kind}_model_parallel_size": size}, 8, 8)
        for kind, size in [("expert", 1), ("tensor", 2), ("expert", 8)]
    )
    assert by_ep["loading"] == whole["loading"] == pytest.approx(by_tp["loading"] - 4 * 4 * experts / 8)
    # Two gathered layers in bf16, and one's gradient in both precisions.
    assert whole["actor update"] - by_ep["actor update"] == pytest.approx(10 * experts * 7 / 8, rel=0.01)


def test_the_advice_for_experts_that_tp_does_not_split_is_ep():
    shape = ModelShape.of(transformers.Qwen3MoeConfig(num_hidden_layers=48))
    settings = {"actor.tensor_model_parallel_size": 4, "rollout.name": "vllm", "rollout.tensor_model_parallel_size": 4}
    two_nodes = dataclasses.replace(GPUS, pool=PoolShape(2, 8, "trainer"))
    *_, advice = shortfalls(config_with(GRPO | settings), Workload({"actor": shape}, 512, 512, 1024), two_nodes)
    assert "It would take" in advice and "actor_rollout_ref.actor.expert_model_parallel_size=" in advice
