"""verl's call parsers. Each of ours can be had as one, and one that a user registers is a `multi_turn.format`."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from configs.errors import LockstepError
from configs.user_code import code_in_use
from rollout.prompts import Schemas
from rollout.tools import formats
from rollout.tools.formats import Format, ParsedReply, TokenFormat, call_from_json, formats_of
from trainer.verl_adapter.agents.current import EPISODE
from trainer.verl_adapter.calling import wait_for
from trainer.verl_adapter.tools.schemas import OpenAIFunctionToolSchema, schema_dict

Parser = TypeVar("Parser", bound="type[ToolParser]")


class FunctionCall(BaseModel):
    arguments: str  # JSON.
    name: str
    tool_call_id: str | None = None


class ToolParser:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Sequence[Any] | None = None
    ) -> tuple[str, list[FunctionCall]]:
        raise NotImplementedError(f"{type(self).__name__} needs a method extract_tool_calls")

    @classmethod
    def get_tool_parser(cls, name: str, tokenizer: Any) -> "ToolParser":
        known = formats_of(code_in_use())
        if name not in known:
            raise LockstepError(
                f"There is no call format {name}, only {', '.join(known)}. Register yours with @ToolParser.register."
            )
        parser = known[name]
        return parser.definition(tokenizer) if isinstance(parser, TokenFormat) else _TextParser(tokenizer, parser)

    @classmethod
    def register(cls, name: str) -> Callable[[Parser], Parser]:
        def register(kind: Parser) -> Parser:
            try:
                inspect.signature(kind.extract_tool_calls).bind("self", "responses_ids", "tools")
            except TypeError:
                raise LockstepError(
                    f"{kind.__name__} needs `async def extract_tool_calls(self, responses_ids, tools=None)`."
                ) from None
            code_in_use().register_format(name, TokenFormat(functools.partial(_parse, kind), kind))
            return kind

        return register


class _TextParser(ToolParser):
    def __init__(self, tokenizer: Any, parse: Format) -> None:
        super().__init__(tokenizer)
        self._parse_text = parse

    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Sequence[Any] | None = None
    ) -> tuple[str, list[FunctionCall]]:
        """As in verl, a call that cannot be read is passed over. The session counts it."""
        episode = EPISODE.get(None)
        stop_ids = episode.generator.plan.sampling.stop_ids if episode else ()
        has_stopped = len(responses_ids) > 0 and responses_ids[-1] in (*stop_ids, self.tokenizer.eos_token_id)
        text = self.tokenizer.decode(responses_ids[:-1] if has_stopped else responses_ids)
        schemas = [schema_dict(tool) for tool in tools or ()]
        if episode and not schemas:  # Values get their types from them.
            schemas = list(episode.tools.schemas)
        parsed = self._parse_text(text, schemas)
        if episode:
            episode.note_malformed(responses_ids, sum(bool(call.error) for call in parsed.calls))
            episode.transcript.note_calls(responses_ids, parsed)
        calls = [
            FunctionCall(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
            for call in parsed.calls
            if not call.error
        ]
        return parsed.content, calls


class HermesToolParser(_TextParser):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, formats.hermes)


class GptOssToolParser(_TextParser):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, formats.gpt_oss)


async def extract(parser: ToolParser, ids: list[int], tools: Schemas) -> tuple[str, list[FunctionCall]]:
    schemas = [OpenAIFunctionToolSchema.model_validate(tool) for tool in tools]
    content, calls = await parser.extract_tool_calls(ids, schemas)
    episode = EPISODE.get(None)
    if episode and not isinstance(parser, _TextParser):
        episode.transcript.note_calls(ids, _as_parsed(content, calls))
    return content, calls


def _parse(kind: type[ToolParser], ids: list[int], tokenizer: Any, tools: Schemas) -> ParsedReply:
    return _as_parsed(*wait_for(extract(kind(tokenizer), ids, tools)))


def _as_parsed(content: str | None, calls: Sequence[FunctionCall]) -> ParsedReply:
    return ParsedReply(content or "", [call_from_json(call.name, call.arguments) for call in calls])
