"""Replies from a generative reward model: on our replicas, or at an OpenAI-compatible URL."""

import asyncio
import datetime
import email.utils
import hashlib
import os
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

from configs.errors import LockstepError, summarize
from configs.schema import JudgeConfig, RolloutConfig
from configs.secrets import masker
from reward.models.replicas import Dispatcher
from reward.models.spec import RewardModelSpec
from reward.score import CannotScore
from rollout.engines.protocol import EngineClient
from rollout.markers import defused
from workers.decoding.requests import Generation, Request, Sampling

_RETRY_PAUSES = (0.5, 2.0, 8.0)
# Fields that `extra_body` may not set, and what takes their place.
_OWN_FIELDS = {
    "messages": "they come from the template",
    "n": "set reward_model.rollout.n",
    "stream": "a verdict is read from a whole reply",
}


class Replies(NamedTuple):
    texts: list[str]
    cut_off: bool  # One of them reached its length limit, and could have ended earlier.
    truncated: bool = False  # The prompt was.


def configured_sampling(spec: RewardModelSpec) -> Sampling:
    config = spec.config.rollout
    return Sampling(config.sampling_temperature, config.top_k, config.top_p, config.repetition_penalty, spec.stop_ids)


async def generate(
    replica: EngineClient, ids: Sequence[int], sampling: Sampling, max_tokens: int, n: int, seed: int
) -> list[Generation]:
    """The draws follow from the seed and the prompt, and not from when or where it is asked."""
    first = int.from_bytes(hashlib.blake2b(repr((seed, list(ids))).encode(), digest_size=7).digest())
    requests = [Request(tuple(ids), sampling, max_tokens, first + index, first, index) for index in range(n)]
    return await asyncio.gather(*map(replica.generate, requests))


class ReplicaChat:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._spec = dispatcher, dispatcher.spec

    def plain(self, text: str) -> str:
        return str(self._spec.plain(text))

    async def ask(self, prompt: str, timeout: float) -> Replies:
        spec, config = self._spec, self._spec.config.rollout
        async with self._dispatcher.lease(config.n) as replica, self._dispatcher.time_limit(timeout):
            ids, truncated = spec.fit(spec.encode([{"role": "user", "content": prompt}]))
            budget = min(config.response_length, spec.context_length - len(ids))
            replies = await generate(replica, ids, configured_sampling(spec), budget, config.n, config.seed)
        texts = [spec.tokenizer.decode(reply.token_ids, skip_special_tokens=True) for reply in replies]
        cut_off = not config.ignore_eos and any(reply.finish_reason != "stop" for reply in replies)
        return Replies(texts, cut_off, truncated)


class RemoteChat:
    def __init__(self, judge: JudgeConfig, key: str, sampling: RolloutConfig) -> None:
        self._url = (judge.url or "").rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._secret = os.environ.get(judge.api_key_env, "").strip() if judge.api_key_env else ""
        if judge.api_key_env and not self._secret:
            # The value is not shown: it may be the key itself, put here by mistake.
            raise LockstepError(f"{key}.api_key_env must be the name of an environment variable that is set.")
        for name, reason in _OWN_FIELDS.items():
            if name in judge.extra_body:
                raise LockstepError(f"{key}.extra_body cannot have {name}: {reason}.")
        self._key = key
        self._slots = asyncio.Semaphore(judge.max_concurrent)
        self._count = sampling.n
        options = {
            "model": judge.model,
            "max_tokens": sampling.response_length,
            "temperature": sampling.sampling_temperature,
            "top_p": sampling.top_p,
            # OpenAI's own API refuses these.
            **({"top_k": sampling.top_k} if sampling.top_k > 0 else {}),
            **({"ignore_eos": True} if sampling.ignore_eos else {}),
            **({"repetition_penalty": sampling.repetition_penalty} if sampling.repetition_penalty != 1 else {}),
            **judge.extra_body,
        }
        self._options = {name: value for name, value in options.items() if value is not None}

    def plain(self, text: str) -> str:
        return defused(text)

    async def ask(self, prompt: str, timeout: float) -> Replies:
        """One request per reply, since many servers ignore `n`."""
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        async with (
            self._slots,
            asyncio.timeout(timeout),
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(), trust_env=True) as session,
        ):
            deadline = asyncio.get_running_loop().time() + timeout
            replies = [await self._complete(session, prompt, deadline) for _ in range(self._count)]
        cut_off = not self._options.get("ignore_eos") and any(reason == "length" for _, reason in replies)
        return Replies([text for text, _ in replies], cut_off)

    async def _complete(self, session: aiohttp.ClientSession, prompt: str, deadline: float) -> tuple[str, str | None]:
        """A server that says when to come back is not down, so such a pause uses up no attempt."""
        body = {**self._options, "messages": [{"role": "user", "content": masker().in_input(prompt)}]}
        pauses = iter(_RETRY_PAUSES)
        while True:
            may_pass, asked_pause, advice = True, None, ""
            try:
                async with session.post(self._url, json=body) as response:
                    if response.ok:
                        choice = (await response.json())["choices"][0]
                        return str(choice["message"]["content"] or ""), choice.get("finish_reason")
                    problem = f"status {response.status}: {await response.text(errors='replace')}"
                    may_pass = response.status in (408, 429) or response.status >= 500
                    asked_pause = _seconds_to_wait(response.headers.get("Retry-After", ""))
                    if response.status in (400, 422):
                        advice = f" If it refuses a field, set that to null in {self._key}.extra_body."
            except aiohttp.ClientError as error:
                problem = summarize(error)
            except (LookupError, TypeError, ValueError):
                problem = "the reply is not a chat completion"
            pause = next(pauses, None) if asked_pause is None else max(asked_pause, _RETRY_PAUSES[0])
            if pause is None or not may_pass:
                break
            if asyncio.get_running_loop().time() + pause >= deadline:
                advice = f" A further attempt in {pause:g} s would not fit within reward.timeout."
                break
            await asyncio.sleep(pause)
        problem = problem.replace(self._secret, "***") if self._secret else problem
        raise CannotScore(f"got no answer from {self._url}: {problem:.300}{advice}")


def _seconds_to_wait(retry_after: str) -> float | None:
    """The header holds either seconds or a date. None if it is neither."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        date = email.utils.parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()
