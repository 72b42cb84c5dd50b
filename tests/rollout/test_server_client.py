"""The client against a fake server that injects faults, and the router."""

import asyncio
import dataclasses
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as FakeServer
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import ModelConfig, RolloutConfig
from reward.models.router import Router
from rollout.engines.servers import connection, engine
from rollout.engines.servers.connection import Connection, ServerFault
from rollout.engines.servers.dialect import Call, ServerSpec
from rollout.engines.servers.sglang import SGLang
from rollout.engines.servers.vllm import VLLM
from workers.decoding.feeds import Feed
from workers.decoding.requests import Drafts, Generation, Request, Sampling

REQUEST = Request((5, 6), Sampling(stop_ids=(1,)), 3, 0)


def chunk(ids, finish=None, log_probs=None, version="7"):
    entries = [[value, None, None] for value in ([-0.5] * len(ids) if log_probs is None else log_probs)]
    meta = {"output_token_logprobs": entries, "finish_reason": finish and {"type": finish}, "weight_version": version}
    return {"output_ids": ids, "meta_info": meta}


def against(scripts, use=lambda client: client.generate(REQUEST, "7"), timeout=60.0):
    """Each script answers one request: a status, or a list of chunks and pauses."""

    async def answer(request):
        script = scripts.pop(0)
        if isinstance(script, int | dict):
            return web.json_response(script, status=script if isinstance(script, int) else 200)
        response = web.StreamResponse()
        await response.prepare(request)
        for step in script:
            await (
                response.write(f"data: {json.dumps(step)}\n\n".encode())
                if isinstance(step, dict)
                else asyncio.sleep(step)
            )
        return response

    async def run():
        app = web.Application()
        app.router.add_post("/{route}", answer)
        async with FakeServer(app, host="127.0.0.1") as server:
            spec = ServerSpec(RolloutConfig(server_timeout=timeout), ModelConfig(), 100, 50, "float32", "cpu")
            client = Connection(str(server.make_url("")), "key", SGLang(), spec)
            try:
                return await use(client)
            finally:
                await client.close()

    return asyncio.run(run())


def test_a_busy_or_cut_off_request_is_sent_again_from_its_start(monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_PAUSES", (0, 0, 0))
    assert against([503, [chunk([9])], [chunk([8]), chunk([1], "stop")]]) == Generation([8, 1], [-0.5] * 2, "stop")
    with pytest.raises(ServerFault, match="4 times"):
        against([503] * 4)


def test_a_feed_shows_only_the_first_attempt_that_had_tokens(monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_PAUSES", (0, 0, 0))
    feed = Feed()
    scripts = [[chunk([])], [chunk([9])], [chunk([8]), chunk([1], "stop")]]
    assert against(scripts, lambda client: client.generate(REQUEST, "7", feed)).token_ids == [8, 1]
    assert feed.after(0).result(0) == [9] and not feed.after(1).done()


@pytest.mark.parametrize("dialect", [VLLM(), SGLang()])
def test_only_a_request_with_a_feed_asks_for_each_token_by_itself(dialect):
    calls = [dialect.generate(dataclasses.replace(REQUEST, feed=feed), RolloutConfig()) for feed in (None, "a")]
    assert [call.body["sampling_params"]["stream_interval"] for call in calls] == [16, 1]


def test_a_refused_request_and_a_failed_control_call_are_not_sent_again():
    with pytest.raises(ServerFault, match="status 400"):
        against([400])
    for reply in (503, {"success": False}):
        with pytest.raises(ServerFault, match="refused /flush"):
            against([reply], lambda client: client.control([Call("/flush")]))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (chunk([8, 9], "length"), "'length' after 2 of 3 tokens"),
        (chunk([8, 9], "stop"), "'stop' after 2"),
        (chunk([8, 9, 9, 9], "length"), "past its limit"),
        (chunk([1, 9, 9], "length"), "or a stop token"),
        (chunk([8, 50, 1], "stop"), "outside the vocabulary"),
        (chunk([8, 1], "stop", [-1.0]), "finite log-prob"),
        (chunk([8, 1], "stop", [-1.0, None]), "finite log-prob"),
        (chunk([8, 1], "stop", [-1.0, -9999.0]), "finite log-prob"),
        (chunk([8, 1], "stop", [-1.0, float("nan")]), "finite log-prob"),
        (chunk([8, 1], "stop", version="6"), "is stale"),
        ({"error": {"message": "too long"}}, "too long"),
    ],
)
def test_a_reply_that_breaks_the_contract_is_an_error(reply, message):
    with pytest.raises(ServerFault, match=message):
        against([[reply]])


def test_an_abort_may_have_no_tokens():
    assert against([[chunk([], "abort")]]) == Generation([], [], "abort")


def test_a_request_that_does_not_fit_is_never_sent():
    with pytest.raises(ServerFault, match="101 tokens: its context holds 100"):
        against([], lambda client: client.generate(Request((5,) * 98, Sampling(), 3, 0), "7"))


def test_the_time_limit_measures_the_servers_progress_and_not_a_requests_wait():
    long_answer = [*[step for _ in range(30) for step in (0.1, chunk([8]))], chunk([1], "stop")]
    request = Request((5,), Sampling(stop_ids=(1,)), 40, 0)

    def both(client):
        return asyncio.gather(client.generate(request, "7"), client.generate(request, "7"))

    replies = against([long_answer, [3.0, chunk([1], "stop")]], both, timeout=2)
    assert sorted(len(reply.token_ids) for reply in replies) == [1, 31]
    with pytest.raises(ServerFault, match=r"no progress on generation for 0\.3 s"):
        against([[chunk([8]), 30]], timeout=0.3)


@given(st.integers(1, 4), st.integers(1, 8), st.lists(st.tuples(st.integers(1, 10), st.integers(0, 9)), max_size=20))
def test_groups_go_in_order_to_the_least_loaded_server_within_its_capacity(servers, capacity, groups):
    router, loads, order = Router(servers, capacity), [0] * servers, []

    async def group(number, sessions, duration):
        async with router.lease(sessions) as server:
            assert loads[server] == min(loads) and (not loads[server] or loads[server] + sessions <= capacity)
            loads[server] += sessions
            order.append(number)
            for _ in range(duration):
                await asyncio.sleep(0)
            loads[server] -= sessions

    async def run():
        await asyncio.wait_for(asyncio.gather(*(group(number, *each) for number, each in enumerate(groups))), 30)

    asyncio.run(run())
    assert order == list(range(len(groups)))


@pytest.mark.parametrize(("servers", "data_ranks"), [(2, 2), (1, 3), (4, 2), (3, 1)])
def test_every_data_parallel_rank_gets_whole_groups_and_is_checked(servers, data_ranks, monkeypatch):
    config = RolloutConfig(name="vllm", data_parallel_size=data_ranks)
    places = sorted((server, rank) for server in range(servers) for rank in range(data_ranks))

    def server(index):
        """It answers with the place that vLLM would send the request to."""

        def remote(request):
            return index, int(VLLM().generate(request, config).headers["X-data-parallel-rank"])

        return SimpleNamespace(generate=SimpleNamespace(remote=remote))

    fleet = SimpleNamespace(
        servers=[server(index) for index in range(servers)],
        data_ranks_per_server=data_ranks,
        spec=SimpleNamespace(config=config),
        logs="logs",
    )
    checked = {}
    check = SimpleNamespace(requests=[REQUEST] * 2, verify=lambda _, sync, replies, advice: checked.update(replies))
    monkeypatch.setattr(engine, "WeightSync", lambda fleet, actor: None)
    monkeypatch.setattr(engine, "wait_all", lambda calls, what: calls)
    served = engine.ServerEngine(fleet, None, check)

    reached = []
    for group, client in enumerate(served.clients * 2):
        [place] = {client.submit(Request((5,), Sampling(), 3, 0, group, sample)) for sample in range(3)}
        reached.append(place)
    assert sorted(reached) == sorted(places * 2)
    served.check_log_probs()
    assert sorted(checked.values()) == [[place] * 2 for place in places]


def test_a_reply_has_the_last_counts_of_drafts_that_its_server_sent():
    chunks = [chunk([7]), chunk([8, 1], "stop")]
    for checks, each in enumerate(chunks, 1):
        each["meta_info"] |= {"spec_num_proposed_drafts": 3 * checks, "spec_num_correct_drafts": 1}
        each["meta_info"]["spec_verify_ct"] = checks
    assert against([chunks]).drafts == Drafts(proposed=6, accepted=1, checks=2)
    counts = {"num_draft_tokens": 6, "num_accepted_draft_tokens": 1, "num_spec_steps": 2}
    assert VLLM().read_chunk({"choices": [], "metrics": {"speculative_decoding": counts}}).drafts == Drafts(6, 1, 2)
