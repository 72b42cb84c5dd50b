"""verl's agent loop class, and how it becomes an agent."""

import asyncio
import copy
import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import hydra.utils
from omegaconf import OmegaConf

from configs.errors import LockstepError
from configs.user_code import code_in_use
from rollout.agents.episode import AgentResult, Episode
from rollout.agents.generation import OutOfRoom
from rollout.agents.turns import dialogue_ids, ids_between_turns
from rollout.content import images_in, with_pictures_as
from rollout.prompts import Message, PromptRenderer, Schemas
from trainer.verl_adapter.agents.current import EPISODE, current_episode
from trainer.verl_adapter.agents.output import outputs_so_far, result_of
from trainer.verl_adapter.agents.server import AsyncLLMServerManager, default_sampling_params
from trainer.verl_adapter.config import as_node, whole_tree
from trainer.verl_adapter.dataset import RLHFDataset, lifted_fields
from trainer.verl_adapter.media import refuse_media, with_images_given
from trainer.verl_adapter.tools.base import BaseTool
from trainer.verl_adapter.tools.registry import as_base_tool
from workers.media.picture import Picture

Loop = TypeVar("Loop", bound=type)
_MEDIA_PARTS = ("video", "video_url", "audio", "audio_url", "input_audio")
_KEYWORDS = (
    "trainer_config",
    "server_manager",
    "tokenizer",
    "processor",
    "dataset_cls",
    "data_config",
    "hf_model_type",
    "tools",
)


@dataclass
class DictConfigWrap:
    config: Any


class ToolListWrap:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode

    @functools.cached_property
    def tools(self) -> list[BaseTool]:
        return [as_base_tool(spec) for spec in self._episode.tools.specs]


@dataclass
class MergedTokens:
    token_ids: list[int]


Merged = tuple[MergedTokens, list[int], list[float] | None]


def register(agent_name: str) -> Callable[[Loop], Loop]:
    def register(kind: Loop) -> Loop:
        code_in_use().register_agent(agent_name, kind)
        return kind

    return register


class AgentLoopBase(ABC):
    """One object is built for each session."""

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: AsyncLLMServerManager,
        tokenizer: Any,
        processor: Any = None,
        dataset_cls: type = RLHFDataset,
        data_config: DictConfigWrap | None = None,
        **kwargs: Any,
    ) -> None:
        self.config = trainer_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = data_config.config if data_config else self.config.data
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.dataset_cls = dataset_cls
        self.loop = asyncio.get_running_loop()
        self.__episode = current_episode()
        self.apply_chat_template_kwargs = dict(self.__episode.renderer.format.template_kwargs)
        self.mm_processor_kwargs: dict[str, Any] = {}

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        """Returns an AgentLoopOutput, or a list of them."""

    async def process_multi_modal_info(self, messages: Sequence[Message]) -> dict[str, Any]:
        for message in messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else ():
                if isinstance(part, Mapping) and part.get("type") in _MEDIA_PARTS:
                    refuse_media("A message", **{f"a part of type {part['type']}": part})
        pictures = images_in(self.__episode.renderer.with_pictures(messages))
        return {"images": [picture.open() for picture in pictures]} if pictures else {}

    process_vision_info = process_multi_modal_info

    async def apply_chat_template(
        self,
        messages: Sequence[Message],
        tools: Schemas | None = None,
        images: Any = None,
        videos: Any = None,
        remove_system_prompt: bool = False,
        audios: Any = None,
        mm_processor_kwargs: Any = None,
    ) -> list[int]:
        """With `remove_system_prompt`, the tokens for messages that follow a reply."""
        refuse_media("apply_chat_template", videos=videos, audios=audios)
        messages = self.__with_pictures(messages, images)
        if not remove_system_prompt:
            return self.__prompt_ids(messages, tools)
        # As in verl, they begin with the first message: what ends the reply before it is the loop's to add.
        episode = self.__episode
        replies = [each.response_ids for each in episode.trajectories if each.response_ids]
        has_stopped = replies and replies[-1][-1] in episode.generator.plan.sampling.stop_ids
        end = replies[-1][-1] if has_stopped else self.tokenizer.eos_token_id
        stop_ids = {end, *episode.generator.plan.sampling.stop_ids}
        ids = ids_between_turns(self.__renderer(), end, stop_ids, messages, tools or ())
        while self.tokenizer.chat_template and ids and self.tokenizer.decode(ids[:1]).isspace():
            del ids[0]
        episode.transcript.note_added(ids, messages)
        return ids

    async def ct_build_initial_tokens(
        self,
        messages: Sequence[Message],
        tools: Schemas | None = None,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
    ) -> list[int]:
        refuse_media("ct_build_initial_tokens", videos=videos, audios=audios)
        return self.__prompt_ids(self.__with_pictures(messages, images), tools)

    async def ct_merge_assistant_token(
        self,
        runtime_token_ids: Sequence[int],
        assistant_token_ids: Sequence[int],
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        assistant_logprobs: Sequence[float] | None = None,
    ) -> Merged:
        """Log-probs come back only while every sampled token has one."""
        before = response_logprobs if any(response_mask) else [0.0] * len(response_mask)
        log_probs = None
        if before is not None and len(before) == len(response_mask) and assistant_logprobs is not None:
            log_probs = [*before, *assistant_logprobs]
        mask = [*response_mask, *[1] * len(assistant_token_ids)]
        return MergedTokens([*runtime_token_ids, *assistant_token_ids]), mask, log_probs

    async def ct_merge_non_assistant_msg(
        self,
        previous_messages: Sequence[Message],
        updated_messages: Sequence[Message],
        runtime_token_ids: Sequence[int],
        response_mask: Sequence[int],
        response_logprobs: Sequence[float] | None = None,
        tools: Schemas | None = None,
        images: Any = None,
    ) -> Merged:
        """`images` are those of the new messages, if their parts lack them."""
        if list(updated_messages[: len(previous_messages)]) != list(previous_messages):
            raise LockstepError("ct_merge_non_assistant_msg: the new messages must begin with the old ones.")
        messages = self.__with_pictures(updated_messages[len(previous_messages) :], images)
        stop_ids = self.__episode.generator.plan.sampling.stop_ids
        added = []
        if messages:
            added = ids_between_turns(self.__renderer(), runtime_token_ids[-1], stop_ids, messages, tools or ())
        self.__episode.transcript.note_added(added, messages)
        log_probs = None if response_logprobs is None else [*response_logprobs, *[0.0] * len(added)]
        return MergedTokens([*runtime_token_ids, *added]), [*response_mask, *[0] * len(added)], log_probs

    def __with_pictures(self, messages: Sequence[Message], images: Any) -> list[Message]:
        return self.__episode.renderer.with_pictures(with_images_given(messages, images))

    def __renderer(self) -> PromptRenderer:
        """A loop may have changed its `apply_chat_template_kwargs`."""
        options = dict(self.apply_chat_template_kwargs)
        return PromptRenderer(
            self.tokenizer, dataclasses.replace(self.__episode.renderer.format, template_kwargs=options)
        )

    def __prompt_ids(self, messages: Sequence[Message], tools: Schemas | None) -> list[int]:
        ids = self.__rendered(messages, tools)
        self.__episode.transcript.note_prompt(ids, messages)
        return ids

    def __rendered(self, messages: Sequence[Message], tools: Schemas | None) -> list[int]:
        """The row's own messages are held to the prompt limit, and others to the context."""
        renderer = self.__renderer()
        row = dataclasses.replace(self.__episode.row, messages=list(messages))
        if row.messages == self.__episode.row.messages:
            return self.__episode.opening_ids(renderer, tools or ())
        if any(message.get("role") == "tool" for message in messages):
            return dialogue_ids(renderer, messages, tools or ())  # There a tool's output stays text.
        return renderer.whole_ids(row, tools or ())

    @classmethod
    def as_agent(
        cls, name: str, arguments: Mapping[str, Any], where: str
    ) -> Callable[[Episode], Coroutine[Any, Any, AgentResult]]:
        if inspect.isabstract(cls) or not inspect.iscoroutinefunction(inspect.unwrap(cls.run)):
            raise LockstepError(f"{where}: {cls.__name__} needs `async def run(self, sampling_params, **kwargs)`.")
        signature = inspect.signature(cls)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        if takes_any or "name" in signature.parameters:  # verl passes it only from a YAML entry.
            arguments = {"name": name, **arguments}
        try:
            signature.bind(**dict.fromkeys([*_KEYWORDS, *arguments]))
        except TypeError as error:
            raise LockstepError(
                f"{where}: {cls.__name__} cannot be built with verl's keywords and its entry: {error}."
            ) from None

        async def agent(episode: Episode) -> AgentResult:
            EPISODE.set(episode)
            server = AsyncLLMServerManager(episode)
            plan = episode.generator.plan
            own = {key: _instantiated(value) for key, value in arguments.items()}
            loop = cls(**(_constructor_arguments(episode, server) | own))
            try:
                returned = await loop.run(default_sampling_params(plan.sampling), **_row_arguments(episode))
            except OutOfRoom as full:
                outputs = outputs_so_far(server.exchanges, plan.response_length)
                if not outputs:
                    raise LockstepError(f"The loop has no reply to train on. {full}") from None
                return dataclasses.replace(result_of(outputs, server.exchanges, episode), stop_reason=full.stop_reason)
            return result_of(returned, server.exchanges, episode)

        return agent


def _constructor_arguments(episode: Episode, server: AsyncLLMServerManager) -> dict[str, Any]:
    tree = whole_tree(episode.config)
    custom = episode.config.data.custom_cls
    return {
        "trainer_config": DictConfigWrap(tree),
        "server_manager": server,
        "tokenizer": episode.tokenizer,
        "processor": None,
        "dataset_cls": _dataset_class(custom.path, custom.name),
        "data_config": DictConfigWrap(tree.data),
        "hf_model_type": None,
        "tools": ToolListWrap(episode),
    }


def _dataset_class(path: str | None, name: str | None) -> Any:
    if not path or not name:
        return RLHFDataset
    return code_in_use().function(f"{path}:{name}", "data.custom_cls.path")


def _instantiated(value: Any) -> Any:
    """verl builds a loop with Hydra, which also builds any `_target_` within its entry."""
    node = as_node(value)
    return hydra.utils.instantiate(node) if OmegaConf.is_config(node) else node


def _row_arguments(episode: Episode) -> Any:
    row = episode.row
    data = episode.config.data
    arguments = {
        **lifted_fields(row.extra_info),
        **row.columns,
        data.prompt_key: copy.deepcopy(row.messages),
        "raw_prompt": copy.deepcopy(row.messages),  # The row keeps its own, by which `apply_chat_template` knows them.
        "data_source": row.data_source,
        data.reward_fn_key: row.data_source,
        "reward_model": {"ground_truth": row.ground_truth},
        "extra_info": row.extra_info,
        "uid": episode.id.uid,
        "session_id": episode.id.session_id,
        "global_steps": episode.generator.plan.step,
    }
    return with_pictures_as(arguments, functools.cache(Picture.open)) if row.pictures else arguments
