"""A model that cannot be packed runs in padded batches, but only where padding changes nothing."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

from configs.schema import ModelConfig
from tests.support import plain
from tests.support.in_process import InProcess, build_actor, start_roles
from tests.support.models import load_plain, tiny_config
from tests.support.sessions import config_with
from workers.checks.architecture import choose_fast_paths
from workers.decoding.plain import PlainDecoder
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model.loading import open_language_model
from workers.tokens.batch import TokenBatch


def paths_of(folder, spoil=lambda model: None, max_length=64):
    opened = open_language_model(ModelConfig(str(folder)))
    spoil(opened.model)
    paths = choose_fast_paths(opened, False, max_length)
    return paths.pads_passes, paths.pads_decoding


def ignore_the_mask(model):
    model.model.register_forward_pre_hook(
        lambda _, args, rest: (args, rest | {"attention_mask": None}), with_kwargs=True
    )


def look_ahead(model):
    model.model.norm.register_forward_hook(lambda _, __, states: states + 0.1 * states.mean(1, keepdim=True))


def test_the_check_finds_a_model_that_padding_would_change(tiny_model):
    assert paths_of(tiny_model()) == (True, True)
    assert paths_of(tiny_model(), ignore_the_mask) == (True, False)
    assert paths_of(tiny_model(), look_ahead) == (False, False)


def test_positions_that_depend_on_the_longest_sequence_mean_one_at_a_time(tmp_path):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 256, "factor": 128.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    transformers.AutoModelForCausalLM.from_config(tiny_config("llama", rope_parameters=rope)).save_pretrained(tmp_path)
    assert paths_of(tmp_path, max_length=300) == (False, False)


@pytest.mark.parametrize(("name", "expected"), [("llama", [[5, 1000]]), ("gemma2", [[4, 1000], [1, 1000]])])
def test_a_pass_holds_many_rows_but_few_with_eager_attention(name, expected, tiny_model, device):
    settings = {"model.path": tiny_model(name), "model.use_remove_padding": False, "algorithm.adv_estimator": "grpo"}
    config = config_with(settings)
    batch = TokenBatch.of([[5] * 1000] * 5, [[6]] * 5, [[1]] * 5, [0] * 5)
    actor = start_roles(config, InProcess(device)).actor
    [passes], _ = actor._plan(batch, np.arange(5), config.actor_rollout_ref.actor.pass_limits)
    assert [[len(part), 1000] for part in passes] == expected


@pytest.mark.parametrize("pads", [True, False])
def test_the_engine_reads_each_prompt_once_and_all_responses_in_one_pass(pads, tiny_model, device):
    config = config_with({"model.path": tiny_model("mistral"), "model.use_remove_padding": False})
    replica, shapes = ActorReplica(device, build_actor(device, config), config.actor_rollout_ref.rollout), []
    replica.fast_paths = dataclasses.replace(replica.fast_paths, pads_decoding=pads)
    replica.load_weights()
    replica.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    prompts = [(2, 9), (2, 9), (2, 8, 7, 6, 5, 11, 12), (2, 8, 7, 6, 5, 11, 12)]
    futures = [replica.submit(Request(prompt, Sampling(), 4 - seed, seed)) for seed, prompt in enumerate(prompts)]
    replica.serve()
    assert shapes == ([(2, 7), (3, 1), (2, 1), (1, 1)] if pads else [(1, 7), (1, 2), *[(1, 1)] * 6])

    replies = [future.result(0) for future in futures]
    padded = plain.Padded.of(prompts, [reply.token_ids for reply in replies])
    with torch.no_grad():
        expected = plain.log_probs_and_entropy(load_plain(tiny_model("mistral")), padded)[0][padded.mask > 0]
    np.testing.assert_allclose(np.concatenate([reply.log_probs for reply in replies]), expected, atol=1e-4)


@torch.no_grad()
def test_padding_does_not_count_against_a_models_context():
    """GPT-Neo's mask is a square of the context's size."""
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "max_position_embeddings": 8}
    model = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(attention_types=[[["global"], 1]], **sizes)).eval()
    tokens, decoder = torch.arange(3, 11), PlainDecoder(model, torch.device("cpu"), pads=True)
    decoder.start([[1] * 7, [3, 4]], [1, 1], [None, None])
    decoder.keep([1])
    logits = torch.cat([decoder.advance(token[None]) for token in tokens[2:]])
    torch.testing.assert_close(logits, model(tokens[None]).logits[0, 2:])
