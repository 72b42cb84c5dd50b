"""One behaviour on three engines, and then what only servers have."""

import asyncio
import contextlib
import dataclasses
import re
import threading
import urllib.error
import urllib.request

import psutil
import pytest
import ray
import torch
import transformers

from configs.errors import LockstepError
from configs.roles import roles_of
from rollout.engines.servers.sync import WeightSync
from tests.support import plain, ranks
from tests.support.agents import run_agent
from tests.support.command import toy_settings
from tests.support.engines import start_models
from tests.support.inputs import inputs_with
from tests.support.models import EOS_IDS, load_plain, tiny_config, tiny_tokenizer
from tests.support.processes import descendants_with_argument
from tests.support.sessions import config_with
from workers.cluster.pools import Pools
from workers.cluster.waiting import plain_errors
from workers.decoding.requests import Generation, Request, Sampling
from workers.tokens.columns import KEPT_SETS

PROMPT, CONTEXT = (2, 9, 8, 7, 20, 21), 4000
ENGINES = ["embedded", *(pytest.param(name, marks=pytest.mark.engine) for name in ("vllm", "sglang"))]


class Running:
    def __init__(self, name, folder, roles, engine, runner):
        self.name, self.folder, self.actor, self.engine, self.runner = name, folder, roles.actor, engine, runner
        self.model = load_plain(folder / "model")

    def generate(self, *requests):
        async def run():
            return await asyncio.gather(*map(self.engine.clients[0].generate, requests))

        with plain_errors("the test"):
            return self.runner.run(run())

    def shake(self, pattern, size):
        """Moves the actor's weights, and the plain model's with them."""
        self.actor.shards.call(ranks.add_noise, pattern, size)
        self.model.load_state_dict(self.actor.shards.call(ranks.weights)[0])

    def logits(self, request, reply):
        ids = torch.tensor([[*request.prompt_ids, *reply.token_ids]])
        return self.model(ids).logits[0, len(request.prompt_ids) - 1 : -1].detach()

    def assert_follows_the_actor(self, prompt=PROMPT):
        request = Request(prompt, Sampling(), 20, 1)
        [reply] = self.generate(request)
        batch = plain.Padded.of([prompt], [reply.token_ids])
        expected = plain.log_probs_and_entropy(self.model, batch)[0][batch.mask > 0]
        assert len(reply.token_ids) == 20 and reply.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.fixture(scope="module", params=ENGINES)
def running(request, server_python, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    server = {} if name == "embedded" else {"rollout.server_python": server_python(name)}
    local_ray = request.getfixturevalue("local_ray")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("served", tie_word_embeddings=False))
    model.generation_config.update(do_sample=True, repetition_penalty=1.3, top_k=2, eos_token_id=EOS_IDS)
    model.save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    limits = {"data.max_response_length": CONTEXT, "rollout.max_model_len": CONTEXT}
    config = config_with({**toy_settings(folder, folder / "model"), **limits, "rollout.name": name, **server})
    with contextlib.ExitStack() as stack:
        pools = Pools(config.trainer, roles_of(config), config.actor_rollout_ref.nccl_timeout, stack, local_ray)
        pools.connect()
        roles, engine = start_models(config, inputs_with(config), pools, stack)
        engine.sync_weights()
        yield Running(name, folder, roles, engine, stack.enter_context(asyncio.Runner()))


@pytest.fixture
def served(running):
    if running.name == "embedded":
        pytest.skip("for servers only")
    return running


@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_greedy_decoding_uses_our_penalty_and_not_the_models(running, penalty):
    request = Request(PROMPT, Sampling(0, repetition_penalty=penalty), 40, 0)
    [reply] = running.generate(request)
    assert len(reply.token_ids) == 40 and reply.finish_reason == "length"
    for position, logits in enumerate(running.logits(request, reply)):
        # SGLang penalises only the tokens of the response.
        seen = [*PROMPT * (running.name != "sglang"), *reply.token_ids[:position]]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        assert reply.token_ids[position] == logits.argmax()
        assert reply.log_probs[position] == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6), Sampling(top_k=4), Sampling(0.8, top_p=0.6)], ids=str)
def test_sampling_options_act_and_log_probs_mean_what_the_manual_says(running, sampling):
    request = Request(PROMPT, sampling, 60, 3)
    [reply] = running.generate(request)
    scaled = kept = running.logits(request, reply) / sampling.temperature
    if sampling.top_k > 0:
        kept = transformers.TopKLogitsWarper(sampling.top_k)(None, kept)
    kept = transformers.TopPLogitsWarper(sampling.top_p)(None, kept)
    chosen = (torch.arange(60), reply.token_ids)
    assert kept[chosen].isfinite().all()
    assert (scaled.argsort(-1, descending=True).argsort(-1)[chosen] >= 2).any(), "the model's top_k of 2 was applied"
    expected = (scaled if running.name == "sglang" else kept).log_softmax(-1)[chosen]
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_seed_repeats_alone_or_in_a_batch(running):
    requests = [Request(PROMPT, Sampling(), 20, 2**63 - 1 - index, sample=index) for index in range(4)]
    together = [reply.token_ids for reply in running.generate(*requests)]
    assert running.generate(requests[2])[0].token_ids == together[2]
    assert len(set(map(tuple, together))) == 4


def test_stop_ids_end_a_reply_and_are_part_of_it(running):
    [free] = running.generate(Request(PROMPT, Sampling(), 300, 5))
    assert len(free.token_ids) == 300 and set(free.token_ids) & set(EOS_IDS), "without stop ids EOS is ignored"
    for stop_ids in (tuple(EOS_IDS), (*EOS_IDS, free.token_ids[2])):
        length = 1 + min(index for index, token in enumerate(free.token_ids) if token in stop_ids)
        requests = [Request(PROMPT, Sampling(stop_ids=stop_ids), limit, 5) for limit in (300, length)]
        for reply in running.generate(*requests):
            assert (reply.token_ids, reply.finish_reason) == (free.token_ids[:length], "stop")


def test_a_stream_has_the_same_tokens_and_hands_them_over_while_they_are_drawn(running):
    request = Request(PROMPT, Sampling(), 400, 11)
    pieces = []
    streamed = running.runner.run(running.engine.clients[0].stream(request, pieces.append))
    assert streamed.token_ids == running.generate(request)[0].token_ids == [each for own in pieces for each in own]
    assert len(pieces) > 2  # On a busy machine, many tokens come at once.


def test_no_budget_and_a_full_context(running):
    long_prompt = tuple(5 + index % 40 for index in range(CONTEXT - 1))
    empty, last = running.generate(Request(PROMPT, Sampling(), 0, 0), Request(long_prompt, Sampling(), 1, 0))
    assert empty == Generation([], [], "length")
    assert (len(last.token_ids), last.finish_reason) == (1, "length")


def test_the_turns_of_a_session_have_the_models_log_probs(running):
    async def agent(episode):
        chat = episode.conversation()
        await chat.reply(max_tokens=150)
        await chat.reply({"role": "user", "content": "go on"}, max_tokens=150, stop=["no such text"])
        await chat.reply({"role": "tool", "content": "42"}, max_tokens=20, stop=["a", "b"])

    async def run():
        return await run_agent(
            agent, running.engine.clients[0], tiny_tokenizer(), response_length=400, context_length=500
        )

    final = running.runner.run(run()).final
    assert len(final.turn_ends) == 3
    batch = plain.Padded.of([final.prompt_ids], [final.response_ids], [final.loss_mask])
    sampled = [value for value, own in zip(final.rollout_log_probs, final.loss_mask, strict=True) if own]
    assert sampled == pytest.approx(
        plain.log_probs_and_entropy(running.model, batch)[0][batch.mask > 0].tolist(), abs=1e-3
    )


def test_the_kept_sets_are_those_of_top_k_and_top_p(running):
    if running.name == "vllm":
        pytest.skip("it refuses replay_top_p")
    request = Request(PROMPT, Sampling(0.8, top_k=40, top_p=0.6, records_sets=True), 40, 3)
    [reply] = running.generate(request)
    scaled = running.logits(request, reply) / 0.8
    sets = reply.columns[KEPT_SETS]
    assert len(sets) == 40 and max(map(len, sets)) > 1
    for logits, kept, token, log_prob in zip(scaled, sets, reply.token_ids, reply.log_probs, strict=True):
        ranked = logits.softmax(-1).sort(descending=True)
        assert set(kept.tolist()) == set(ranked.indices[: len(kept)].tolist())
        assert ranked.values[: len(kept) - 1].sum() < 0.6 + 1e-3 and ranked.values[: len(kept)].sum() > 0.55
        assert log_prob == pytest.approx((logits[token] - logits[kept.tolist()].logsumexp(0)).item(), abs=1e-3)


def test_an_abort_keeps_its_partial_tokens(running):
    request = Request(PROMPT, Sampling(), CONTEXT - len(PROMPT), 7)
    for delay in (1, 3, 9):  # On a busy machine the first abort may come before the first token.
        done = threading.Event()

        def abort_until_done(done=done, delay=delay):
            while not done.wait(delay):
                running.engine.abort()

        aborter = threading.Thread(target=abort_until_done)
        aborter.start()
        try:
            [reply] = running.generate(request)
        finally:
            done.set()
            aborter.join()
        if reply.token_ids:
            break
    assert reply.finish_reason == "abort" and 0 < len(reply.token_ids) < request.max_new_tokens
    expected = running.logits(request, reply).log_softmax(-1)[torch.arange(len(reply.token_ids)), reply.token_ids]
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("sleeps", [True, False])
def test_new_weights_replace_the_old_ones_and_their_cached_prefixes(running, sleeps):
    prompt = tuple(5 + index * 7 % 40 for index in range(400))
    for _ in range(2):
        running.assert_follows_the_actor(prompt)
        if sleeps:
            running.engine.sleep()
        running.shake(".", 0.02)
        running.engine.sync_weights()
    running.assert_follows_the_actor(prompt)


def test_a_stale_output_head_is_caught_by_the_default_check(served):
    served.engine.check_log_probs()
    served.shake("lm_head", 0.028)
    with pytest.raises(LockstepError, match="max_log_prob_gap") as error:
        served.engine.check_log_probs()
    assert 0.15 < float(re.search(r"by (\S+) on average", str(error.value))[1]) < 0.35
    served.engine.sync_weights()
    served.engine.check_log_probs()


def test_the_folder_transport(served):
    served.engine._fleet.transport = "folder"
    served.engine._sync = WeightSync(served.engine._fleet, served.actor)
    served.shake(".", 0.02)
    served.engine.sync_weights()
    served.assert_follows_the_actor()


def test_a_reply_of_another_weight_version_and_a_bad_request_are_errors(served):
    with pytest.raises(LockstepError, match="ids outside"):
        served.generate(Request((10**6,), Sampling(), 4, 0))
    served.engine.expect_version("99")
    with pytest.raises(LockstepError, match="is stale"):
        served.generate(Request(PROMPT, Sampling(), 4, 0))
    served.engine.sync_weights()


def server_processes(served):
    [top] = [
        each
        for each in descendants_with_argument(str(served.folder / "model"))
        if each.name() != "sh" and each.parent().name().startswith("ray::")
    ]
    return [top, *top.children(recursive=True)]


def test_it_listens_on_loopback_and_guards_its_control_routes_with_a_key_that_is_not_shown(served):
    processes, dialect = server_processes(served), served.engine._fleet.dialect
    sockets = [socket for process in processes for socket in process.net_connections() if socket.status == "LISTEN"]
    assert sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    key, words = processes[0].environ()[dialect.key_variable], processes[0].cmdline()
    assert not any(key in word for process in processes for word in process.cmdline())
    assert key not in (served.folder / f"run/servers/{served.name}-0.log").read_text()
    calls = [*dialect.abort(), *dialect.sleep(False), *dialect.begin_update(True), *dialect.load_bucket([])]
    for call in [*calls, *dialect.finish_update("1", True)]:
        url = f"http://127.0.0.1:{words[words.index('--port') + 1]}{call.route}"
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url, data=b"{}", timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed in a request", "frozen", "killed in its sleep"])
def test_a_lost_server_is_restarted_with_the_current_weights_and_its_requests_are_sent_again(served, fault, caplog):
    served.shake(".", 0.02)
    served.engine.sync_weights()
    processes = server_processes(served)
    if fault == "killed in a request":
        threading.Timer(0.3, processes[0].kill).start()
        [reply] = served.generate(Request(PROMPT, Sampling(), 1500, 0))
        assert len(reply.token_ids) == 1500
    elif fault == "frozen":
        ray.get(served.engine._fleet.servers[0].__ray_call__.remote(shorten_patience))
        for process in processes:
            process.suspend()
    else:
        served.engine.sleep()
        processes[0].kill()
        psutil.wait_procs(processes[:1], timeout=1)
        served.engine.sync_weights()
    served.assert_follows_the_actor()
    assert "Restarting that server" in caplog.text and f"{served.name}-0.log" in caplog.text
    assert not psutil.wait_procs(processes, timeout=10)[1]
    served.shake(".", 0.02)
    served.engine.sync_weights()
    served.assert_follows_the_actor()


def shorten_patience(server):
    spec = server._connection._spec
    server._connection._spec = dataclasses.replace(spec, config=dataclasses.replace(spec.config, server_timeout=3))
