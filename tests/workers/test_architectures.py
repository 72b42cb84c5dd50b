"""Each kind of model against its own plain forward: training, decoding and export."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from configs.errors import LockstepError
from configs.schema import ModelConfig
from tests.support import plain, tracing
from tests.support.in_process import InProcess, build_actor, build_critic, start_roles
from tests.support.models import ARCHITECTURES, PLAIN, load_plain, tiny_config
from tests.support.objectives import policy_sum
from tests.support.ranks import gradients as gradients_of
from tests.support.sessions import config_with
from workers.checks.architecture import choose_fast_paths
from workers.cluster.devices import products
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import head
from workers.model.family import ModelFamily
from workers.model.fast_paths import FastPaths
from workers.model.flops import Cost, Work
from workers.model.loading import open_critic, open_language_model
from workers.model.packing import pack
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ENTROPY, LOG_PROBS, VALUES
from workers.training.export import export_model

PROMPTS = [[2, 9, 8, 7, 6, 5, 11, 12]] * 3 + [[2, 9, 8, 20]] * 2
RESPONSES = [[10, 11, 12, 13, 14, 15, 16, 17, 1], [10, 11, 30], [21], [5, 6, 7, 8, 9], [5, 6, 7, 8, 9]]
MASKS = [[1] * 9, [1] * 3, [1], [1, 0, 0, 0, 1], [1, 1, 1, 0, 0]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, MASKS, [0, 0, 0, 1, 1])
# Each is like another that CI does run.
SLOW = {"glm4_moe", "qwen3_next", "qwen3_5_moe", "lfm2_moe", "bloom"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in ARCHITECTURES]
# A step of these makes the host wait.
UNCAPTURED = {"gpt2", "mixtral"}


def config_of(folder, **settings):
    return config_with({"model.path": folder, "rollout.temperature": 0.7, **settings})


def update(actor, config, advantages, rate=1e-3):
    batch, objective = policy_sum(BATCH, config.actor_rollout_ref.actor, advantages)
    return actor.update([batch], objective, rate)


def plain_gradients(model, advantages):
    padded = plain.Padded.of(PROMPTS, RESPONSES, MASKS)
    log_probs, entropy = (part[padded.mask > 0] for part in plain.log_probs_and_entropy(model, padded, 0.7))
    (-log_probs * torch.tensor(advantages) - 0.1 * entropy).sum().backward()
    return log_probs.detach(), entropy.detach(), {name: tensor.grad for name, tensor in model.named_parameters()}


@pytest.mark.parametrize("name", NAMES)
def test_gradients_equal_the_plain_ones_and_the_export_is_the_trained_model(
    name, tiny_model, device, tmp_path, monkeypatch
):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 400)
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 0)
    config = config_of(tiny_model(name), **{"actor.entropy_coeff": 0.1, "actor.optim.clip_grad": 1e9})
    actor, advantages = build_actor(device, config), np.linspace(-1, 2, BATCH.num_actions)
    assert actor.fast_paths().packing == (name not in PLAIN), actor.fast_paths()
    assert actor.fast_paths().pads_passes == actor.fast_paths().pads_decoding == (name in PLAIN)
    assert actor.fast_paths().chunked_head

    report = update(actor, config, advantages)
    log_probs, entropy, gradients = plain_gradients(load_plain(tiny_model(name)), advantages)
    np.testing.assert_allclose(report.outputs[LOG_PROBS], log_probs, atol=1e-4)
    np.testing.assert_allclose(report.outputs[ENTROPY], entropy, atol=1e-4)
    plain.assert_tensors_agree(gradients_of(actor), gradients)

    export_model(actor, tmp_path, with_weights=True)
    exported = load_plain(tmp_path)
    trained = np.concatenate([actor.forward([BATCH.select(np.array([row]))]).outputs[LOG_PROBS] for row in range(5)])
    np.testing.assert_allclose(trained, plain_gradients(exported, advantages)[0], atol=1e-4)
    assert np.abs(trained - report.outputs[LOG_PROBS]).max() > 1e-2
    is_tied = exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
    assert is_tied == exported.config.tie_word_embeddings
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32


@pytest.mark.parametrize("way", ["plain", "prepacked", "as on cuda"])
@pytest.mark.parametrize("name", NAMES)
def test_the_engine_follows_the_updated_model_while_responses_come_and_go(
    name, way, tiny_model, device, tmp_path, monkeypatch
):
    config = config_of(tiny_model(name), **{"rollout.max_num_seqs": 5, "rollout.max_num_batched_tokens": 10})
    actor = build_actor(device, config)
    replica = ActorReplica(device, actor, config.actor_rollout_ref.rollout)
    if way == "prepacked":
        monkeypatch.setattr(products, "_LARGE_WEIGHT", 0)
    if way == "as on cuda":
        tracing.decode_as_on_cuda(replica)
    replica.load_weights()
    replica.submit(Request((2, 9), Sampling(), 2, 0))
    replica.serve()
    replica.release()
    update(actor, config, np.ones(BATCH.num_actions), rate=1e-2)
    replica.load_weights()
    export_model(actor, tmp_path, with_weights=True)
    replays = tracing.capture.replays

    prompts = [(2, 9, 8, *range(10, 10 + extra)) for extra in (0, 9, 3, 14, 1) for _ in range(1 + extra % 4)]
    sampling = Sampling(temperature=0.7, stop_ids=(1, 3, 5))
    requests = [
        Request(prompt, sampling, 1 + 7 * seed % 19, seed, seed, session=str(seed))
        for seed, prompt in enumerate(prompts)
    ]
    futures = [replica.submit(request) for request in requests]
    replica.serve()
    # Second turns. Some of them find their session's cache.
    for request, future in list(zip(requests, futures, strict=True)):
        prompts.append((*request.prompt_ids, *future.result(0).token_ids, *[20] * (request.seed % 8)))
        futures.append(replica.submit(dataclasses.replace(request, prompt_ids=prompts[-1], max_new_tokens=4)))
    replica.serve()
    generations = [future.result(0) for future in futures]

    padded = plain.Padded.of(prompts, [generation.token_ids for generation in generations])
    expected = plain.log_probs_and_entropy(load_plain(tmp_path), padded, 0.7)[0][padded.mask > 0].detach()
    np.testing.assert_allclose(np.concatenate([each.log_probs for each in generations]), expected, atol=1e-4)
    if way == "as on cuda" and actor.fast_paths().packing and name not in UNCAPTURED:
        assert tracing.capture.replays > replays


def test_no_micro_batch_makes_the_host_wait(tiny_model, device):
    config = config_of(tiny_model(), **{"actor.entropy_coeff": 0.1})
    actor, ones = build_actor(device, config), np.ones(BATCH.num_actions)
    batch, objective = policy_sum(BATCH, config.actor_rollout_ref.actor, ones)
    waits = []
    for count in (1, 1, 4):
        with tracing.Recording() as recording:
            actor.update([batch] * count, objective, 0.0)
        waits.append(len(recording.waits))
    assert waits[1] == waits[2] > 0


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "mixtral", "deepseek_v3"])
def test_the_counted_flops_are_those_that_torch_counts(name, tiny_model):
    """Eager attention multiplies all pairs of tokens, and the model's own head runs on every token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model(name), attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(5, 25)[None])
    assert Cost.of(model).forward(Work(20, 20, 400, 20)) == pytest.approx(counter.get_total_flops(), rel=0.002)


@pytest.mark.parametrize(("name", "state", "products"), [("qwen3_5", 4 * 8 * 6, 3), ("nemotron_h", 4 * 6 * 8, 2)])
def test_a_recurrent_layer_costs_its_weights_and_its_products_with_the_state(name, state, products, tiny_model):
    """Both have two such layers and one of attention. torch would also count what a scan's chunks add."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(name), experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([[5]]))
    counts = counter.get_flop_counts()["Global"]
    convolutions = sum(2 * each.numel() for name, each in model.named_parameters() if name.endswith("conv1d.weight"))
    cost, heads = Cost.of(model), model.config.num_attention_heads * model.config.head_dim
    assert cost.per_token + cost.per_action == counts[torch.ops.aten.mm] + convolutions + 2 * 2 * state * products
    assert cost.per_pair == 4 * heads


def test_the_work_of_a_batch_counts_what_a_group_shares_once():
    prefixes = {
        (group, *row[:end])
        for group, prompt, response in zip([0, 0, 0, 1, 1], PROMPTS, RESPONSES, strict=True)
        for row in [prompt + response]
        for end in range(1, len(row))
    }
    work = Work.of(BATCH, np.arange(5))
    assert (work.tokens, work.pairs) == (len(prefixes), sum(len(prefix) - 1 for prefix in prefixes))
    assert work.actions == sum(map(sum, MASKS)) and Work.of(BATCH, np.arange(0)) == Work(0, 0, 0, 0)


@pytest.mark.parametrize("name", ["llama", "gpt2", "lfm2"])
def test_a_critic_starts_at_zero(name, tiny_model, device):
    critic = build_critic(device, config_of(tiny_model(name)))
    assert critic.forward([BATCH.select(np.array([0]))]).outputs[VALUES].tolist() == [0.0] * 9


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_classifier_brings_its_head_and_is_exported_with_it(name, device, tmp_path):
    kind = transformers.AutoModelForTokenClassification
    model = kind.from_config(tiny_config(name, num_labels=1)).eval()
    model.save_pretrained(tmp_path / "in")
    critic = build_critic(device, config_of(tmp_path / "in"))
    export_model(critic, tmp_path / "out", with_weights=True)
    padded = plain.Padded.of(PROMPTS, RESPONSES, MASKS)
    for source in (model, load_plain(tmp_path / "out", kind)):
        expected = plain.values_of(source, padded)[padded.mask > 0].detach()
        np.testing.assert_allclose(critic.forward([BATCH]).outputs[VALUES], expected, atol=1e-5)


def test_a_critic_finds_the_backbone_where_base_model_is_the_whole_model(device, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2}
    transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes)).save_pretrained(tmp_path)
    critic = build_critic(device, config_of(tmp_path))
    assert critic.forward([BATCH.select(np.array([2]))]).outputs[VALUES].tolist() == [0.0]


def test_a_model_that_cannot_run_in_bf16_names_the_setting(device, tmp_path):
    config = transformers.XGLMConfig(vocab_size=50, d_model=32, ffn_dim=32, num_layers=1, attention_heads=4)
    transformers.XGLMForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(LockstepError, match=r"trainer\.precision=fp32"):
        build_actor(dataclasses.replace(device, dtype=torch.bfloat16), config_of(tmp_path))


def test_a_classifier_with_two_labels_is_no_critic(tmp_path):
    transformers.AutoModelForSequenceClassification.from_config(tiny_config("llama")).save_pretrained(tmp_path)
    with pytest.raises(LockstepError, match=r"critic.model.path.*2 labels"):
        open_critic(config_of(tmp_path).critic.model)


def test_missing_weights_are_refused_and_not_made_up(device, tmp_path):
    transformers.AutoModelForCausalLM.from_config(tiny_config("qwen3")).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(LockstepError, match=r"lacks 1 of the model's weights, such as lm_head.weight"):
        build_actor(device, config_of(tmp_path))


def test_bf16_compute_keeps_fp32_master_weights_and_about_the_same_gradient(tiny_model, device):
    config = config_of(tiny_model(), **{"actor.entropy_coeff": 0.1, "actor.optim.clip_grad": 1e9})
    bf16, advantages = dataclasses.replace(device, dtype=torch.bfloat16), np.linspace(-1, 2, BATCH.num_actions)
    actor = build_actor(bf16, config)
    report = update(actor, config, advantages)
    log_probs, _, gradients = plain_gradients(load_plain(tiny_model()), advantages)
    assert 1e-4 < np.abs(report.outputs[LOG_PROBS] - log_probs.numpy()).max() < 0.1
    plain.assert_tensors_agree(gradients_of(actor), gradients, 0.08)
    assert {parameter.dtype for parameter in actor.network.parameters()} == {torch.float32}
    ActorReplica(bf16, actor, config.actor_rollout_ref.rollout).load_weights()
    assert {parameter.dtype for parameter in actor.skeleton.parameters()} == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_5", "nemotron_h", "lfm2", "jamba"])
def test_in_bf16_each_kind_of_layer_passes_its_checks_and_stays_near_fp32(name, tiny_model, device):
    """By the median, since a rounding can send a token to another expert."""
    config = config_of(tiny_model(name), **{"actor.entropy_coeff": 0.1, "algorithm.adv_estimator": "grpo"})
    pool, ones = InProcess(dataclasses.replace(device, dtype=torch.bfloat16)), np.ones(BATCH.num_actions)
    roles = start_roles(config, pool)
    actor = roles.actor.shards.shard
    replicas = pool.host("engine", ActorReplica, actor, config.actor_rollout_ref.rollout)
    replicas.shard.load_weights()
    roles.checks.of_decoders(pool, replicas)
    assert not [verdict for verdict in roles.checks.verdicts if verdict.problem]
    assert replicas.shard.fast_paths.packing == (name not in PLAIN)

    log_probs, _, exact = plain_gradients(load_plain(tiny_model(name)), ones)
    assert 1e-4 < np.median(np.abs(update(actor, config, ones).outputs[LOG_PROBS] - log_probs.numpy())) < 0.05
    ours = gradients_of(actor)
    similarities = [torch.cosine_similarity(ours[name].flatten(), exact[name].flatten(), 0) for name in exact]
    assert np.median(similarities) > 0.95


def test_the_check_catches_a_cap_that_the_head_does_not_know(tiny_model, device, monkeypatch):
    known = head.OutputHead.of
    monkeypatch.setattr(head.OutputHead, "of", lambda *args: dataclasses.replace(known(*args), cap=None))
    config = config_of(tiny_model("gemma2"), **{"actor.entropy_coeff": 0.1, "actor.optim.clip_grad": 1e9})
    actor, advantages = build_actor(device, config), np.ones(BATCH.num_actions)
    assert not actor.fast_paths().chunked_head and "logits" in actor.fast_paths().why_not
    update(actor, config, advantages)
    plain.assert_tensors_agree(gradients_of(actor), plain_gradients(load_plain(tiny_model("gemma2")), advantages)[2])


def test_the_check_catches_a_missed_window_that_is_longer_than_its_sample(monkeypatch, tmp_path):
    transformers.AutoModelForCausalLM.from_config(tiny_config("mistral", sliding_window=4096)).save_pretrained(tmp_path)
    opened = open_language_model(ModelConfig(str(tmp_path)))
    monkeypatch.setattr(ModelFamily, "window_of", lambda self, layer: None)
    assert "hidden states differ" in choose_fast_paths(opened, True, 8192).why_not
    assert opened.model.config.sliding_window == 4096 and opened.model.config._attn_implementation == "sdpa"


def test_a_micro_batch_without_actions_is_one_pad_token_without_loss():
    packed = pack(TokenBatch.of([[5, 6]], [[]], [[]], [0]), 7, torch.device("cpu"), FastPaths(True, True))
    assert packed.tokens.tolist() == [7] and not len(packed.targets) and not len(packed.sources.places)


def test_gradient_checkpointing_saves_activations(tiny_model, device):
    def saved_bytes(enabled):
        config = config_of(tiny_model(), **{"model.enable_gradient_checkpointing": enabled})
        actor, sizes = build_actor(device, config), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda x: x
        ):
            update(actor, config, np.ones(BATCH.num_actions))
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 3


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.extended), "mistral"])
def test_memory_grows_linearly_up_to_32000_tokens(name, tiny_model):
    command = [sys.executable, "-m", "tests.support.peak_memory", str(tiny_model(name)), "8000", "32000"]
    # Otherwise malloc keeps freed tensors, more or fewer of them from run to run.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    short, long = map(float, subprocess.check_output(command, env=environment, text=True).split()[-2:])
    # Four times the length. One boolean mask of 32,000 squared alone would take 1,000 MB.
    assert long < 5 * short and long < 600, (short, long)
