"""What a custom function finds at `reward_router_address`: the routes of vLLM and SGLang, on any engine.

Each scoring process has its own, on loopback, so it needs no key and works on every node.
"""

import asyncio
import dataclasses
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiohttp import web

from configs.errors import summarize
from reward.models.classifier import probabilities
from reward.models.generation import configured_sampling, generate
from reward.models.replicas import Dispatcher, Endpoints
from reward.score import CannotScore
from rollout import chat_api
from rollout.chat_api import ApiError, Options, optional
from rollout.content import images_in
from workers.media.picture import Picture

Body = dict[str, Any]


class _Reply(NamedTuple):
    text: str
    finish_reason: str
    token_ids: list[int]


def function_arguments(endpoints: Endpoints) -> dict[str, Any]:
    """Serves them on a thread of its own, since a plain function blocks while it waits for it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reward routes", daemon=True).start()
    starting = chat_api.serve(_Routes(endpoints).app, "127.0.0.1")
    _, port = asyncio.run_coroutine_threadsafe(starting, loop).result()
    return {"reward_router_address": f"127.0.0.1:{port}", "reward_model_tokenizer": endpoints.spec.tokenizer}


class _Routes:
    def __init__(self, endpoints: Endpoints) -> None:
        self._spec = endpoints.spec
        self._dispatcher = Dispatcher(endpoints)
        self.app = chat_api.application()
        self._draws = 0  # A function that asks twice, to vote, must get two draws.
        if self._spec.labels:
            routes = {"/classify": self._classify, "/v1/embeddings": self._embeddings}
        else:
            routes = {"/v1/chat/completions": self._chat, "/v1/completions": self._complete, "/generate": self._raw}
        self._routes: dict[str, Callable[[Body], Awaitable[Body]]] = dict(routes)
        self.app.router.add_route("*", "/{route:.*}", self._handle)

    async def _handle(self, request: web.Request) -> web.Response:
        if request.method != "POST" or request.path not in self._routes:
            raise ApiError(f"This reward model answers POST to {', '.join(self._routes)}.", status=404)
        body = await chat_api.read_body(request)
        try:
            return web.json_response(await self._routes[request.path](body))
        except CannotScore as error:
            raise ApiError(f"The reward model {error}") from None
        except ApiError:
            raise
        except Exception as error:
            cause = getattr(error, "cause", error)  # Ray wraps what a replica raised.
            raise ApiError(f"The reward model failed. {summarize(cause)}", status=500) from None

    async def _classify(self, body: Body) -> Body:
        wants_logits = body.get("use_activation", body.get("activation")) is False
        data = []
        for index, logits in enumerate(await self._logits(body)):
            values = logits if wants_logits else probabilities(logits, self._spec.independent_labels)
            label = self._spec.labels[values.index(max(values))]
            data.append({"index": index, "label": label, "probs": values})
        return {"data": data}

    async def _embeddings(self, body: Body) -> Body:
        all_logits = await self._logits(body)
        data = [{"index": index, "object": "embedding", "embedding": logits} for index, logits in enumerate(all_logits)]
        return {"object": "list", "data": data}

    async def _logits(self, body: Body) -> list[list[float]]:
        """Of each input."""

        async def classify(ids: list[int]) -> list[float]:
            async with self._dispatcher.lease() as replica:
                return list(await replica.classify(ids))

        given: Any = self._encoded(chat_api.read_messages(body), {}) if "messages" in body else body.get("input")
        is_several = isinstance(given, list) and len(given) > 0 and not isinstance(given[0], int)
        inputs = given if is_several else [given]
        all_ids = [self._ids(each, "input") for each in inputs]
        return await asyncio.gather(*map(classify, all_ids))

    async def _chat(self, body: Body) -> Body:
        template_options = optional(body, "chat_template_kwargs", dict) or {}
        messages = chat_api.read_messages(body, self._spec.pictures)
        ids = self._ids(self._encoded(messages, template_options), "messages")
        replies = await self._generate(ids, body, images_in(messages))
        choices = [
            {"message": {"role": "assistant", "content": reply.text}, "finish_reason": reply.finish_reason}
            for reply in replies
        ]
        tokens = sum(len(reply.token_ids) for reply in replies)
        return chat_api.envelope("chat.completion", body.get("model"), choices, len(ids), tokens)

    async def _complete(self, body: Body) -> Body:
        ids = self._ids(body.get("prompt"), "prompt")
        replies = await self._generate(ids, body)
        choices = [{"text": reply.text, "finish_reason": reply.finish_reason} for reply in replies]
        tokens = sum(len(reply.token_ids) for reply in replies)
        return chat_api.envelope("text_completion", body.get("model"), choices, len(ids), tokens)

    async def _raw(self, body: Body) -> Body:
        ids = self._ids(body.get("input_ids") or body.get("text"), "input_ids")
        options = optional(body, "sampling_params", dict) or {}
        if Options.of(options).n > 1:
            raise ApiError("/generate gives one reply. Use /v1/completions for several.", "n")
        [reply] = await self._generate(ids, options)
        meta_info = {"finish_reason": {"type": reply.finish_reason}}
        return {"text": reply.text, "output_ids": reply.token_ids, "meta_info": meta_info}

    def _encoded(self, messages: list[Body], template_options: Body) -> list[int]:
        return self._spec.encode(self._spec.plain(messages), **template_options)

    def _ids(self, given: Any, param: str) -> list[int]:
        """Nothing is cut here, where it could not be counted."""
        if not isinstance(given, str | list):
            raise ApiError(f"{param} must be text or token ids.", param)
        ids: list[int] = self._spec.tokenizer.encode(given, verbose=False) if isinstance(given, str) else given
        self._spec.check(ids)
        if len(ids) > self._spec.input_limit:
            message = (
                f"The input has {len(ids)} tokens; the limit is {self._spec.input_limit} ({self._spec.key}.rollout)."
            )
            raise ApiError(message, param, "context_length_exceeded")
        return ids

    async def _generate(self, ids: list[int], body: Body, pictures: Sequence[Picture] = ()) -> list[_Reply]:
        """What the request leaves open comes from the config."""
        spec = self._spec
        config = self._spec.config.rollout
        options = Options.of(body)
        if options.stream or body.get("tools"):
            raise ApiError("The reward model's routes have no streaming and no tools.")
        asked: dict[str, Any] = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
        given = {name: value for name, value in asked.items() if value is not None}
        sampling = dataclasses.replace(configured_sampling(spec), **given)
        budget = min(options.max_tokens or config.response_length, spec.context_length - len(ids))
        seed = options.seed
        if seed is None:
            self._draws += 1
            seed = config.seed + self._draws
        async with self._dispatcher.lease(options.n) as replica:
            generations = await generate(replica, ids, sampling, budget, options.n, seed, spec.locate(ids, pictures))
        replies = []
        for generation in generations:
            whole = spec.tokenizer.decode(generation.token_ids, skip_special_tokens=True)
            text = chat_api.before_stop(whole, options.stop)
            finish_reason = str(generation.finish_reason) if text == whole else "stop"
            replies.append(_Reply(text, finish_reason, generation.token_ids))
        return replies
