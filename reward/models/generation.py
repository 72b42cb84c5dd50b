"""Replies from a generative reward model: on our replicas, or at an OpenAI-compatible URL."""

import asyncio
import datetime
import email.utils
import hashlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import aiohttp

from configs.errors import LockstepError, summarize
from configs.schema import JudgeConfig, RolloutConfig
from configs.secrets import masker
from reward.models.replicas import Dispatcher
from reward.models.spec import RewardModelSpec
from reward.score import CannotScore
from rollout.content import Content, Part, as_sent, images_in, is_image
from rollout.engines.protocol import EngineClient
from rollout.markers import defused
from workers.decoding.requests import Generation, Request, Sampling
from workers.media.refs import Media, keyed

if TYPE_CHECKING:
    from tenacity import RetryCallState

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
    replica: EngineClient, ids: Sequence[int], sampling: Sampling, max_tokens: int, n: int, seed: int, media: Media = ()
) -> list[Generation]:
    """The draws follow from the seed and the prompt, and not from when or where it is asked."""
    digest = hashlib.blake2b(repr((seed, keyed(ids, media).tolist())).encode(), digest_size=7).digest()
    group = int.from_bytes(digest)
    requests = [
        Request(tuple(ids), sampling, max_tokens, group + sample, group, sample, media=media) for sample in range(n)
    ]
    return await asyncio.gather(*map(replica.generate, requests))


class ReplicaChat:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._spec = dispatcher.spec

    def plain(self, text: str) -> str:
        return str(self._spec.plain(text))

    async def ask(self, prompt: Content, timeout: float) -> Replies:
        spec = self._spec
        config = spec.config.rollout
        async with self._dispatcher.lease(config.n) as replica, self._dispatcher.time_limit(timeout):
            messages = [{"role": "user", "content": prompt}]
            ids, truncated, media = spec.fit(spec.encode(messages), images_in(messages))
            budget = min(config.response_length, spec.context_length - len(ids))
            replies = await generate(replica, ids, configured_sampling(spec), budget, config.n, config.seed, media)
        texts = [spec.tokenizer.decode(reply.token_ids, skip_special_tokens=True) for reply in replies]
        cut_off = not config.ignore_eos and any(reply.finish_reason != "stop" for reply in replies)
        return Replies(texts, cut_off, truncated)


@dataclass(eq=False)
class _NoAnswer(Exception):
    """Of one attempt."""

    problem: str
    may_pass: bool = True
    asked_pause: float | None = None
    advice: str = ""


class _Pauses:
    """Those of one request. A server that says when to come back is not down, so such a pause uses up no attempt."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._failures = 0
        self.too_long: float | None = None  # The pause that would have passed the deadline.

    def next_pause(self, state: "RetryCallState") -> float:
        fault = state.outcome.exception() if state.outcome else None
        if isinstance(fault, _NoAnswer) and fault.asked_pause is not None:
            return max(fault.asked_pause, _RETRY_PAUSES[0])
        self._failures += 1
        return _RETRY_PAUSES[min(self._failures, len(_RETRY_PAUSES)) - 1]

    def should_stop(self, state: "RetryCallState") -> bool:
        if self._failures > len(_RETRY_PAUSES):
            return True
        if asyncio.get_running_loop().time() + state.upcoming_sleep >= self._deadline:
            self.too_long = state.upcoming_sleep
            return True
        return False


def _request_options(judge: JudgeConfig, sampling: RolloutConfig) -> dict[str, Any]:
    options: dict[str, Any] = {
        "model": judge.model,
        "max_tokens": sampling.response_length,
        "temperature": sampling.sampling_temperature,
        "top_p": sampling.top_p,
    }
    # OpenAI's own API refuses these three, so they are sent only where they act.
    if sampling.top_k > 0:
        options["top_k"] = sampling.top_k
    if sampling.ignore_eos:
        options["ignore_eos"] = True
    if sampling.repetition_penalty != 1:
        options["repetition_penalty"] = sampling.repetition_penalty
    options.update(judge.extra_body)
    return {name: value for name, value in options.items() if value is not None}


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
        self._options = _request_options(judge, sampling)

    def plain(self, text: str) -> str:
        return defused(text)

    async def ask(self, prompt: Content, timeout: float) -> Replies:
        """One request per reply, since many servers ignore `n`."""
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        async with (
            self._slots,
            asyncio.timeout(timeout),
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(), trust_env=True) as session,
        ):
            deadline = asyncio.get_running_loop().time() + timeout
            content = masker().in_input(prompt) if isinstance(prompt, str) else await asyncio.to_thread(_parts, prompt)
            replies = [await self._complete(session, content, deadline) for _ in range(self._count)]
        cut_off = not self._options.get("ignore_eos") and any(reason == "length" for _, reason in replies)
        return Replies([text for text, _ in replies], cut_off)

    async def _complete(
        self, session: aiohttp.ClientSession, content: Content, deadline: float
    ) -> tuple[str, str | None]:
        import tenacity  # Runs without a judge at a URL do not need it.

        body = {**self._options, "messages": [{"role": "user", "content": content}]}
        pauses = _Pauses(deadline)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _NoAnswer) and error.may_pass),
            wait=pauses.next_pause,
            stop=pauses.should_stop,
            reraise=True,
        )
        try:
            return await retrying(self._post, session, body)
        except _NoAnswer as fault:
            problem = fault.problem.replace(self._secret, "***") if self._secret else fault.problem
            advice = fault.advice
            if pauses.too_long is not None:
                advice = f" A further attempt in {pauses.too_long:g} s would not fit within reward.timeout."
            raise CannotScore(f"got no answer from {self._url}: {problem:.300}{advice}") from None

    async def _post(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[str, str | None]:
        """The reply's text, and why it ended."""
        try:
            async with session.post(self._url, json=body) as response:
                if not response.ok:
                    raise await self._refusal(response)
                choice = (await response.json())["choices"][0]
                return str(choice["message"]["content"] or ""), choice.get("finish_reason")
        except aiohttp.ClientError as error:
            raise _NoAnswer(summarize(error)) from None
        except (LookupError, TypeError, ValueError):
            raise _NoAnswer("the reply is not a chat completion") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> _NoAnswer:
        advice = ""
        if response.status in (400, 422):
            advice = f" If it refuses a field, set that to null in {self._key}.extra_body."
        return _NoAnswer(
            problem=f"status {response.status}: {await response.text(errors='replace')}",
            may_pass=response.status in (408, 429) or response.status >= 500,
            asked_pause=_seconds_to_wait(response.headers.get("Retry-After", "")),
            advice=advice,
        )


def _parts(content: list[Part]) -> list[Part]:
    mask = masker().in_input
    return [as_sent(part) if is_image(part) else {"type": "text", "text": mask(part["text"])} for part in content]


def _seconds_to_wait(retry_after: str) -> float | None:
    """The header holds either seconds or a date. None if it is neither."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        date = email.utils.parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()
