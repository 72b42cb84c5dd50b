"""A session's client, when its generation is cut off."""

import asyncio
import dataclasses
import time

from rollout.agents.pausing import Gate, SessionClient
from rollout.agents.session import _ends_in_time
from workers.decoding.requests import Generation, Request, Sampling
from workers.tokens.columns import WEIGHT_VERSIONS

REQUEST = Request((7, 8), Sampling(stop_ids=(1,)), 6, seed=3)


class Cut:
    """Gives the pieces in turn. Before one that is aborted, the gate closes for a moment."""

    def __init__(self, gate, *pieces):
        self.gate, self.pieces, self.requests = gate, list(pieces), []

    async def generate(self, request):
        self.requests.append(request)
        ids, reason = self.pieces.pop(0)
        if reason == "abort" and self.gate:
            self.gate.close()
            asyncio.get_running_loop().call_later(0.01, self.gate.open, len(self.requests))
        return Generation(ids, [-1.0] * len(ids), reason)

    async def stream(self, request, on_tokens):
        generation = await self.generate(request)
        on_tokens(generation.token_ids)
        return generation


def test_it_goes_on_with_its_remaining_budget_also_after_an_abort_without_tokens():
    gate = Gate()
    engine = Cut(gate, ([5, 6], "abort"), ([], "abort"), ([4, 4, 4, 4], "length"))
    client = SessionClient(engine, gate, 0)
    whole = asyncio.run(client.generate(REQUEST))
    assert (whole.token_ids, whole.finish_reason) == ([5, 6, 4, 4, 4, 4], "length")
    assert whole.columns[WEIGHT_VERSIONS].tolist() == [0, 0, 2, 2, 2, 2] and client.versions == {0, 2}
    assert engine.requests[2] == dataclasses.replace(
        REQUEST, prompt_ids=(7, 8, 5, 6), max_new_tokens=4, routes_from=3, drawn=2
    )


def test_a_stream_goes_on_after_a_pause_and_repeats_no_token():
    gate, heard = Gate(), []
    client = SessionClient(Cut(gate, ([5, 6], "abort"), ([4, 1], "stop")), gate, 0)
    assert asyncio.run(client.stream(REQUEST, heard.extend)).token_ids == heard == [5, 6, 4, 1]


def test_a_head_counts_only_for_the_request_that_it_came_from():
    first = SessionClient(Cut(None, ([5, 6], "abort")), Gate(), 0, keeps_head=True)
    assert asyncio.run(first.generate(REQUEST)).finish_reason == "abort"

    def continued(**changes):
        client = SessionClient(Cut(None, ([1], "stop")), Gate(), 1, first.head)
        return asyncio.run(client.generate(dataclasses.replace(REQUEST, **changes))).token_ids

    assert continued() == [5, 6, 1]
    assert continued(prompt_ids=(7, 9)) == continued(sampling=Sampling(0.5)) == continued(max_new_tokens=1) == [1]


def test_a_pause_does_not_count_towards_a_sessions_time_limit():
    async def in_time(is_paused):
        gate = Gate()
        if is_paused:
            gate.close()
        return await _ends_in_time(asyncio.create_task(asyncio.sleep(1)), 0.2, gate.clock)

    assert asyncio.run(in_time(True)) and not asyncio.run(in_time(False))
    gate = Gate()
    gate.close()
    before = gate.clock()
    time.sleep(0.3)
    gate.open(1)
    assert gate.clock() < time.monotonic() - 0.29 and gate.clock() >= before
