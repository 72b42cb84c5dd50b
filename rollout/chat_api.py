"""OpenAI's chat API as a server sees it: checked requests, replies and errors."""

import json
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiohttp import web

from rollout.content import Content, image_part, images_in, is_image, joined
from rollout.messages import ROLES, for_template
from workers.media.picture import BadImage
from workers.media.reading import is_data_url
from workers.media.refs import PlaceholderError

if TYPE_CHECKING:
    from workers.model.vision.tokens import PictureTokens

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 100
MAX_IMAGES = 256
MAX_ITEMS = {"messages": 10_000, "tools": 1000, "stop": 256, "stop_sequences": 256}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "thinking")
_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "an array", dict: "an object"}
# Parameters that would change the reply, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none", "required"),  # Nothing forces a call: the reply is sampled as for auto.
    "functions": ([],),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_new_tokens")

Placed = tuple[str, Any]  # A message in the chat API's form, after the name of its place in the request.


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def application(
    error_body: Callable[[web.Request, ApiError], dict[str, Any]] = lambda _, error: error.body(),
) -> web.Application:
    """It answers every error with JSON, by default in OpenAI's shape."""

    @web.middleware
    async def errors(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPException as error:
            refusal = ApiError(f"{request.method} {request.path}: {error.text}", status=error.status)
        body = error_body(request, refusal)
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    return web.Application(middlewares=[errors], client_max_size=MAX_BODY_BYTES)


async def serve(app: web.Application, host: str) -> tuple[web.AppRunner, int]:
    """On a free port. A client that hangs up cancels its request."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, host, 0, backlog=4096).start()
    return runner, runner.addresses[0][1]


async def read_body(request: web.Request) -> dict[str, Any]:
    body = _read_object(await request.read(), "The body", None)
    for name, limit in MAX_ITEMS.items():
        check_length(body.get(name), name, limit)
    return body


def check_length(items: Any, name: str, limit: int) -> None:
    if isinstance(items, list) and len(items) > limit:
        raise ApiError(f"{name} may have at most {limit:,} items.", name, "array_above_max_length")


def refuse_unsupported(body: dict[str, Any], harmless: Mapping[str, tuple[Any, ...]], prefix: str = "") -> None:
    """`harmless` has the values that each of its fields may have."""
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise ApiError(f"This value of {prefix}{name} is not supported.", prefix + name, "unsupported_value")


def _read_object(text: str | bytes, what: str, param: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text)
        _check_nesting(value)
        json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate is valid JSON, but not text.
    except RecursionError:
        raise ApiError(f"{what} is nested more than {MAX_NESTING} levels deep.", param) from None
    except ValueError:
        raise ApiError(f"{what} is not valid JSON in UTF-8.", param) from None
    if not isinstance(value, dict):
        raise ApiError(f"{what} must be a JSON object.", param)
    return value


def _check_nesting(value: Any, depth: int = 1) -> None:
    """What only just parses would overflow the stack later, in a template or a comparison."""
    if not isinstance(value, dict | list):
        return
    if depth > MAX_NESTING:
        raise RecursionError
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        _check_nesting(item, depth + 1)


def required(body: dict[str, Any], name: str, kind: type[Any], where: str) -> Any:
    """A field of the object at the place `where`."""
    if type(body.get(name)) is not kind:
        raise ApiError(f"{where}.{name} must be {_KINDS[kind]}.", f"{where}.{name}")
    return body[name]


def optional(body: dict[str, Any], name: str, kind: type[Any], low: float = -math.inf, high: float = math.inf) -> Any:
    value: Any = body.get(name)
    if value is None:
        return None
    allowed_kinds = (float, int) if kind is float else (kind,)
    if type(value) not in allowed_kinds:
        raise ApiError(f"{name} must be {_KINDS[kind]}.", name)
    if kind in (int, float) and not low <= value <= high:
        raise ApiError(f"{name} must be from {low:g} to {high:g}.", name)
    return value


@dataclass(frozen=True)
class Options:
    """What a request says about generation. None: it does not say."""

    n: int
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: tuple[str, ...]
    stream: bool

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Options":
        refuse_unsupported(body, UNSUPPORTED)
        return cls.read(body, TOKEN_LIMITS, "stop")

    @classmethod
    def read(cls, body: dict[str, Any], limit_names: Sequence[str], stop_name: str) -> "Options":
        """Under the names that an API gives them."""
        return cls(
            stop=_read_stop(body, stop_name),
            max_tokens=_read_token_limit(body, limit_names),
            n=optional(body, "n", int, 1, 128) or 1,
            temperature=optional(body, "temperature", float, 0, 2),
            top_p=optional(body, "top_p", float, 1e-6, 1),
            top_k=optional(body, "top_k", int, -1),
            seed=optional(body, "seed", int),
            stream=bool(optional(body, "stream", bool)),
        )


def _read_stop(body: dict[str, Any], name: str) -> tuple[str, ...]:
    if isinstance(body.get(name), str):
        body = {name: [body[name]]}
    stop = optional(body, name, list) or []
    if not all(isinstance(each, str) and each for each in stop):
        raise ApiError(f"{name} must be a non-empty string, or an array of them.", name)
    return tuple(stop)


def _read_token_limit(body: dict[str, Any], names: Sequence[str]) -> int | None:
    """All are checked, and the first that is given holds."""
    limits = [optional(body, name, int, 1) for name in names]
    return next((limit for limit in limits if limit is not None), None)


def read_messages(body: dict[str, Any], pictures: "PictureTokens | None" = None) -> list[dict[str, Any]]:
    messages = optional(body, "messages", list) or []
    return read_dialogue([(f"messages[{index}]", each) for index, each in enumerate(messages)], "messages", pictures)


def read_dialogue(messages: Sequence[Placed], name: str, pictures: "PictureTokens | None") -> list[dict[str, Any]]:
    """In the form that chat templates take, with the arguments of tool calls as objects.

    `name` is the request's field for them. Without `pictures`, the model reads text only.
    """
    if not messages:
        raise ApiError(f"{name} must be a non-empty array.", name)
    count = len(images_in(message for _, message in messages if isinstance(message, dict)))
    if count > MAX_IMAGES:
        raise ApiError(f"{name} may have at most {MAX_IMAGES} images.", name, "array_above_max_length")
    if pictures:
        try:
            pictures.check_count(count)
        except PlaceholderError as error:
            raise ApiError(f"In {name}, {error}.", name) from None
    return for_template([_read_message(message, param, pictures) for param, message in messages])


def _read_message(given: Any, param: str, pictures: "PictureTokens | None") -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise ApiError(f"{param} needs a role, one of {', '.join(ROLES)}.", param)
    content = "" if given.get("content") is None else given["content"]
    if isinstance(content, list):
        content = joined(_read_part(part, param, pictures) for part in content)
    elif not isinstance(content, str):
        raise ApiError(f"{param}.content must be text, or an array of parts.", param)
    message = {"role": given["role"], "content": content}
    for name in _TEXT_FIELDS:
        if text := optional(given, name, str):
            message[name] = text
    if calls := optional(given, "tool_calls", list):
        message["tool_calls"] = [_read_tool_call(call, f"{param}.tool_calls") for call in calls]
    return message


def _read_part(part: Any, param: str, pictures: "PictureTokens | None") -> Content:
    if isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if not is_image(part):
        raise ApiError(f"{param}.content may have only text and images. Video and audio are not supported.", param)
    if pictures is None:
        raise ApiError(f"{param}.content has an image, but the model is run on text only.", param)
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, dict) else url
    if not is_data_url(url):  # A model may have written it, and must reach neither files nor the network.
        raise ApiError(f"An image in {param} needs its image_url to be a data URL. No other is fetched.", param)
    try:
        return [image_part(pictures.read(url))]
    except BadImage as error:
        raise ApiError(f"An image in {param} {error}", param, "invalid_image") from None


def _read_tool_call(call: Any, param: str) -> dict[str, Any]:
    given = call.get("function") if isinstance(call, dict) else None
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ApiError(f"Each of {param} needs function.name.", param)
    arguments = given.get("arguments") or {}
    if not isinstance(arguments, dict):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        _read_object(text, f"function.arguments in {param}", param)  # A client can mend what a template would garble.
    return {"id": call.get("id"), "function": {"name": given["name"], "arguments": arguments}}


def before_stop(text: str, stop: Sequence[str]) -> str:
    starts = [text.index(each) for each in stop if each in text]
    return text[: min(starts)] if starts else text


def envelope(
    kind: str, model: Any, choices: Sequence[dict[str, Any]], prompt_tokens: int, tokens: int
) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": str(model),
        "choices": [{"index": index, "logprobs": None, **choice} for index, choice in enumerate(choices)],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens},
    }
