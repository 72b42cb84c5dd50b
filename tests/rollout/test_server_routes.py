"""Routed experts over the wire. The servers' CPU builds record none, so these replies are scripted.

vLLM's token route ends with `routed_experts` in its last choice: an .npy file of unsigned numbers, in base64. SGLang
ends with the same key in `meta_info`: the bare int32 numbers, in base64. Both have zeros for dense layers.
"""

import asyncio
import base64
import io
import json

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as FakeServer

from configs.schema import ModelConfig, RolloutConfig
from rollout.engines.servers.command import DIALECTS
from rollout.engines.servers.connection import Connection, ServerFault
from rollout.engines.servers.dialect import ServerSpec
from rollout.engines.servers.routes import routes_in_reply
from workers.decoding.requests import Request, Sampling
from workers.tokens.routes import ROUTES, ExpertSizes

SIZES = ExpertSizes(depth=3, experts=256, chosen=2)
SAMPLING = Sampling(stop_ids=(1,), records_routes=True)
pytestmark = pytest.mark.parametrize("engine", DIALECTS)


def routes_for(tokens, sizes=SIZES):
    """Its first layer is dense."""
    numbers = np.arange(tokens * sizes.depth * sizes.chosen).reshape(tokens, sizes.depth, sizes.chosen)
    return (numbers * 51 % sizes.experts) * (np.arange(sizes.depth) > 0)[:, None]


def event(engine, token, finish=None, routes=None):
    if engine == "sglang":
        meta = {"output_token_logprobs": [[-0.5, token, None]], "weight_version": "7"}
        meta["finish_reason"] = finish and {"type": finish}
        if routes is not None:
            meta["routed_experts"] = base64.b64encode(routes.astype(np.int32).tobytes()).decode()
        return {"output_ids": [token], "meta_info": meta}
    choice = {"token_ids": [token], "logprobs": {"content": [{"logprob": -0.5}]}, "finish_reason": finish}
    choice |= {"weight_versions": [{"version": "7"}], "routed_experts": None}
    if routes is not None:
        np.save(file := io.BytesIO(), routes.astype(np.uint8 if routes.max() < 256 else np.uint16))
        choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
    return {"choices": [choice]}


def generate(engine, request, routes, finish="stop", sizes=SIZES):
    """The reply, and the body that the server got."""
    bodies = []

    async def answer(sent):
        bodies.append(await sent.json())
        events = [event(engine, 8), event(engine, 1, finish, routes)]
        return web.Response(text="".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n")

    async def run():
        app = web.Application()
        app.router.add_post("/{route:.*}", answer)
        async with FakeServer(app, host="127.0.0.1") as server:
            spec = ServerSpec(RolloutConfig(), ModelConfig(), 40_000, 50, "bfloat16", "cuda", routes=sizes)
            client = Connection(str(server.make_url("")), "key", DIALECTS[engine], spec)
            try:
                return await client.generate(request, "7")
            finally:
                await client.close()

    return asyncio.run(run()), bodies[0]


@pytest.mark.parametrize("known", [0, 3])
def test_a_reply_has_the_routes_that_its_sender_lacks(engine, known):
    sent = routes_for(5 - known)
    sent[0] = 0  # The server did not record this token.
    reply, body = generate(engine, Request((5, 6, 7, 8), SAMPLING, 3, 0, routes_from=known), sent)
    if engine == "vllm":
        assert body["sampling_params"]["routed_experts_prompt_start"] == known
    else:
        assert (body["return_routed_experts"], body["routed_experts_start_len"]) == (True, known)
    sent[0] = sent[:, 0] = -1
    assert reply.columns[ROUTES].tolist() == sent.tolist() and reply.columns[ROUTES].dtype == np.int16


def test_other_requests_ask_for_none_and_get_none(engine):
    reply, body = generate(engine, Request((5, 6), Sampling(stop_ids=(1,)), 3, 0), routes_for(3))
    assert "routed_experts" not in json.dumps(body) and not reply.columns


def test_the_routes_of_a_long_request_fit_in_one_line(engine):
    sizes = ExpertSizes(depth=48, experts=128, chosen=8)
    reply, _ = generate(engine, Request((5,) * 20_000, SAMPLING, 3, 0), routes_for(20_001, sizes), sizes=sizes)
    assert np.array_equal(reply.columns[ROUTES][:, 1:], routes_for(20_001, sizes)[:, 1:])


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, "it has no routed experts"),
        (routes_for(4), r"the shape .*, and not \(3, 3, 2\)"),
        (routes_for(3)[:, 1:], r"the shape .*, and not \(3, 3, 2\)"),
        (routes_for(3) * 2, r"an expert outside 0\.\.255"),
        (np.full((3, 3, 2), 9), "to one expert twice"),
    ],
    ids=["none", "a row too many", "no dense layer", "too large", "twice"],
)
def test_routes_that_cannot_be_right_are_an_error_unless_the_request_was_aborted(engine, routes, message):
    request = Request((5, 6), SAMPLING, 3, 0)
    with pytest.raises(ServerFault, match=message):
        generate(engine, request, routes)
    assert generate(engine, request, routes, "abort")[0].columns[ROUTES].tolist() == [[[-1, -1]] * 3] * 3


def test_with_one_expert_a_token_a_zero_is_an_expert(engine):
    sent = np.array([[[0], [2]], [[0], [0]]])
    read = routes_in_reply(sent.ravel() if engine == "sglang" else sent, 2, ExpertSizes(2, 4, 1))
    assert read.tolist() == [[[0], [2]], [[-1], [-1]]]
