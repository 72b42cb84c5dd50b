import dataclasses
import random

import pytest
import torch
import transformers

from configs.errors import LockstepError
from tests.support.in_process import build_actor
from tests.support.models import load_plain
from tests.support.sessions import config_with
from tests.support.tracing import decode_as_on_cuda
from workers.decoding.requests import Drafts, Generation, Request, Round, Sampling
from workers.decoding.sampler import sample
from workers.decoding.weights import ActorReplica

PROMPT = (2, 9, 8, 7)


@pytest.fixture
def actor(tiny_model, device):
    return build_actor(device, config_with({"model.path": tiny_model()}), 256)


def generate(actor, requests, as_on_cuda=False, **limits):
    replica = ActorReplica(
        actor.device, actor, dataclasses.replace(config_with({}).actor_rollout_ref.rollout, **limits)
    )
    replica.load_weights()
    if as_on_cuda:
        decode_as_on_cuda(replica)
    futures = [replica.submit(request) for request in requests]
    replica.serve()
    return [future.result(0) for future in futures]


def many_requests():
    sampling = Sampling(stop_ids=(1,))
    return [
        Request((*PROMPT, *[10 + group] * group), sampling, 90, group * 10 + index, group, index)
        for group in range(4)
        for index in range(3)
    ]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0.6), Sampling(top_k=5), Sampling(top_p=0.7), Sampling(1.5, top_k=40, top_p=0.9)],
    ids=str,
)
def test_draws_and_log_probs_follow_the_distribution_that_transformers_defines(sampling):
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 1300) * 3, 12000
    scores = logits / sampling.temperature
    if sampling.top_k > 0:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0]
    # Half the draws vary the seed, and half the position.
    seeds, positions = [*range(draws // 2), *[7] * (draws // 2)], [*[0] * (draws // 2), *range(1, draws // 2 + 1)]
    tokens, log_probs, _ = sample(logits.expand(draws, -1), sampling, seeds, positions)
    torch.testing.assert_close(log_probs, expected[tokens].log(), atol=1e-4, rtol=0)
    counts, means = torch.bincount(tokens, minlength=1300), expected * draws
    assert ((counts - means).abs() <= 5 * means.sqrt() + 3).all()


def test_a_wide_nucleus_is_found_beyond_the_likeliest_tokens():
    logits = torch.linspace(0, -0.1, 4000)[None]
    tokens, *_ = sample(logits.expand(3000, -1), Sampling(top_p=0.5), range(3000), [0] * 3000)
    assert 1900 < tokens.max() < int((logits.softmax(-1).cumsum(-1) < 0.5).sum()) + 1


def test_draws_survive_rounding_noise():
    torch.manual_seed(0)
    logits, seeds = torch.randn(200, 50_000), range(200)
    noisy = logits + torch.randn_like(logits) * 1e-5
    assert torch.equal(sample(logits, Sampling(), seeds, seeds)[0], sample(noisy, Sampling(), seeds, seeds)[0])


def test_tokens_do_not_depend_on_what_shares_the_batch(actor):
    together, in_pairs = generate(actor, many_requests()), generate(actor, many_requests(), max_num_seqs=2)
    assert [each.token_ids for each in together] == [each.token_ids for each in in_pairs]
    assert len({tuple(each.token_ids) for each in together}) == 12
    assert {each.finish_reason for each in together} == {"stop", "length"}
    for one, other in zip(together, in_pairs, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


@pytest.mark.parametrize("limit", [5, 256])
def test_bursts_and_replayed_steps_of_fixed_shape_give_the_same_responses(limit, actor):
    requests = [dataclasses.replace(each, max_new_tokens=300 - 20 * each.sample) for each in many_requests()]
    requests[0] = dataclasses.replace(requests[0], sampling=Sampling())
    expected = generate(actor, requests)
    for one, other in zip(generate(actor, requests, True, max_num_seqs=limit), expected, strict=True):
        assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


def test_the_order_of_arrival_changes_no_bit(actor):
    requests, order = many_requests(), random.Random(0).sample(range(12), 12)
    expected = generate(actor, requests, max_num_seqs=7)
    assert generate(actor, [requests[index] for index in order], max_num_seqs=7) == [expected[index] for index in order]


def test_a_prompt_is_computed_once_and_finished_responses_not_at_all(actor):
    tokens_read = []
    actor.skeleton.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens_read.append(ids[0].numel()))
    generate(actor, [Request(PROMPT, Sampling(), length, length) for length in (1, 2, 4, 4)])
    assert tokens_read == [4, 3, 2, 2]


@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_greedy_decoding_equals_generate_with_our_penalty_and_not_the_models(penalty, actor, tiny_model):
    [ours] = generate(actor, [Request(PROMPT, Sampling(0, repetition_penalty=penalty), 20, 0)])
    model = load_plain(tiny_model())
    model.generation_config.eos_token_id = None
    theirs = model.generate(torch.tensor([PROMPT]), do_sample=False, repetition_penalty=penalty, max_new_tokens=20)
    assert ours.token_ids == theirs[0, len(PROMPT) :].tolist()


def test_a_stop_token_on_the_last_allowed_place_is_a_stop_and_no_budget_is_no_tokens(actor):
    [free] = generate(actor, [Request(PROMPT, Sampling(), 3, 5)])
    stopping = Sampling(stop_ids=(free.token_ids[-1],))
    stopped, empty = generate(actor, [Request(PROMPT, stopping, 3, 5), Request(PROMPT, stopping, 0, 5)])
    assert (free.finish_reason, stopped.finish_reason, stopped.token_ids) == ("length", "stop", free.token_ids)
    assert empty == Generation([], [], "length")


def test_on_one_fp32_device_a_sync_copies_no_weight(actor):
    generate(actor, [])
    addresses = [parameter.data_ptr() for parameter in actor.network.parameters()]
    assert [parameter.data_ptr() for parameter in actor.skeleton.parameters()] == addresses


def test_a_diverged_model_is_an_error_and_not_noise(actor):
    next(actor.network.parameters()).data.fill_(torch.nan)
    with pytest.raises(LockstepError, match="logits are not finite"):
        generate(actor, many_requests())


@pytest.mark.parametrize("caches", [True, False])
def test_a_sessions_next_turn_reads_only_its_new_tokens_until_the_weights_change(caches, actor):
    config = dataclasses.replace(config_with({}).actor_rollout_ref.rollout, enable_prefix_caching=caches)
    replica, tokens_read = ActorReplica(actor.device, actor, config), []
    replica.load_weights()
    actor.skeleton.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens_read.append(ids[0].numel()))

    def turn(prompt):
        tokens_read.clear()
        future = replica.submit(Request(prompt, Sampling(), 3, 0, session="s"))
        replica.serve()
        return (*prompt, *future.result(0).token_ids, 7, 7), tokens_read[0]

    second, _ = turn(PROMPT)
    third, read = turn(second)
    assert read == (3 if caches else 9)  # The last sampled token, and the two that were added.
    assert turn((*third[:6], 5, 6, 5, 6))[1] <= (4 if caches else 10)
    replica.load_weights()
    assert turn(third)[1] == len(third)


def test_a_cancelled_request_stops_being_decoded(actor):
    replica, passes = ActorReplica(actor.device, actor, config_with({}).actor_rollout_ref.rollout), []
    replica.load_weights()
    future = replica.submit(Request(PROMPT, Sampling(), 50, 0))
    actor.skeleton.get_input_embeddings().register_forward_hook(lambda *_: passes.append(future.cancel()))
    replica.serve()
    assert len(passes) == 1


def repetitive_requests(sampling):
    return [Request((2, *[9, 8, 7] * 3), sampling, 60, index, 0, index) for index in range(2)]


@pytest.mark.parametrize("model", ["llama", "gemma3", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(0), Sampling(0.15, stop_ids=(1,)), Sampling(0.2, top_p=0.8, repetition_penalty=0.9, records_sets=True)],
    ids=str,
)
def test_drafts_save_steps_and_change_no_token(model, sampling, tiny_model, device):
    config = config_with({"model.path": tiny_model(model)})
    actor = build_actor(device, config, 256)
    replies, steps = [], []
    for tokens in (0, 4):
        replica = ActorReplica(device, actor, config.actor_rollout_ref.rollout)
        replica.load_weights()
        replica.use_drafts(tokens)
        if actor.expert_sizes:
            replica.record_routes()
        asked = dataclasses.replace(sampling, records_routes=bool(actor.expert_sizes))
        futures = [replica.submit(request) for request in repetitive_requests(asked)]
        replica.serve()
        replies.append([future.result(0) for future in futures])
        steps.append(replica.count_steps())
    for without, drafted in zip(*replies, strict=True):
        assert (drafted.token_ids, drafted.finish_reason) == (without.token_ids, without.finish_reason)
        assert drafted.log_probs == pytest.approx(without.log_probs, abs=1e-3) and drafted.columns == without.columns
    drafts = sum((reply.drafts for reply in replies[1]), Drafts())
    assert 0 < drafts.accepted <= drafts.proposed and steps[1] <= steps[0]
    assert sampling.temperature or steps[1] < steps[0]
    assert model != "llama" or drafts.accepted < drafts.proposed


def test_rounds_give_what_one_go_gives_and_a_request_that_comes_twice_is_answered_once(actor):
    requests = many_requests()
    replica = ActorReplica(actor.device, actor, config_with({}).actor_rollout_ref.rollout)
    replica.load_weights()
    futures = [replica.join_rounds(request) for request in requests]
    endings = replica.run_round(Round(len(requests), 8))
    assert replica.join_rounds(requests[0]) is futures[0]
    endings += [ending._replace(step=ending.step + 8) for ending in replica.run_round(Round(0, 12))]
    replica.end_rounds()
    whole = generate(actor, requests)
    assert [future.result(0).token_ids for future in futures] == [reply.token_ids[:20] for reply in whole]
    lengths = [len(reply.token_ids) for reply in whole]
    short = [(length, each.group, each.sample, length) for length, each in zip(lengths, requests, strict=True)]
    assert sorted(endings) == sorted(each for each in short if each[0] <= 20) and 0 < len(endings) < len(requests)
