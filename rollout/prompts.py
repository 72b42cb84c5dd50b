"""Rows of data, and the one way from their messages to token ids."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from configs.errors import LockstepError, summarize
from configs.schema.data import Truncation
from configs.sections import MODEL
from rollout.content import images_in, parts_of, with_images_changed
from rollout.json_values import to_json_value
from rollout.long_text import abridged, describe_length
from rollout.messages import Message as Message
from rollout.messages import for_template, with_arguments_as_text
from workers.media.picture import Picture
from workers.media.refs import Media, PlaceholderError

if TYPE_CHECKING:  # It imports torch, which scoring processes are spared.
    from workers.model.vision.tokens import PictureTokens

Schemas = Sequence[dict[str, Any]]  # Of tools, in OpenAI's form.
GREEDY = "greedy-"  # Before a prompt's uid, it names the session that gives remax that prompt's baseline.


@dataclass(frozen=True)
class Row:
    origin: str  # File and line or row, for messages.
    messages: list[Message]
    data_source: str
    ground_truth: Any
    extra_info: Mapping[str, Any]
    agent_name: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # All that the record has but `prompt`, by name.
    file: int = 0  # The place of its file, folder or pattern in the list.
    is_plain_text: bool = False  # The prompt was a string, which is now the content of the only message.
    scorer: str | None = None  # As its entry in the list of files names it.
    ground_truth_problem: str | None = None  # What to say if a scorer needs the ground truth, which the row lacks.
    question: tuple[str, ...] = field(default=(), compare=False)  # Its own text, without what the settings add.

    @property
    def pictures(self) -> list[Picture]:
        return images_in(self.messages)

    @property
    def images(self) -> list[Any]:
        """As PIL images. Each call decodes them."""
        return [picture.open() for picture in self.pictures]

    @property
    def key(self) -> str:
        """16 hex digits for its task, in whatever file, template or system prompt. Each call computes them."""
        task = [self.question or self.messages, self.ground_truth]
        if self.ground_truth is None or not self.question:  # A reward or an environment finds the task in the columns.
            task.append(self.columns)
        return hashlib.blake2b(canonical(task), digest_size=8).hexdigest()


def canonical(value: Any) -> bytes:
    """The same for the same value of a row, whatever the format of its file."""
    return json.dumps(_without_nulls(to_json_value(value)), sort_keys=True).encode()


def _without_nulls(value: Any) -> Any:
    """Parquet fills in the fields that a row lacks."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


@dataclass(frozen=True)
class Prompt:
    """A row as drawn for one step or one validation."""

    uid: str
    row: Row


@dataclass(frozen=True)
class PromptFormat:
    max_length: int
    truncation: Truncation
    template_kwargs: Mapping[str, Any]
    vocabulary_size: int
    limit_key: str  # The setting that max_length comes from.
    pictures: "PictureTokens | None" = None  # None if the run uses no images.

    def require_pictures(self) -> "PictureTokens":
        if self.pictures is None:
            raise LockstepError(
                "There is an image, but this run reads text only. "
                f"With a vision-language model, set {MODEL}.use_images=true."
            )
        return self.pictures

    def read_images(self, images: Sequence[Any]) -> list[Picture]:
        return [self.require_pictures().read(image) for image in images]

    def locate(self, ids: Sequence[int], images: Sequence[Any], read: int | None = None) -> Media:
        """As `PictureTokens.locate`."""
        pictures = self.read_images(images)
        return self.pictures.locate(ids, pictures, read) if self.pictures else ()


class PromptRenderer:
    """The length filter and the agents both use it, so they cannot disagree."""

    def __init__(self, tokenizer: Any, prompt_format: PromptFormat) -> None:
        self.tokenizer = tokenizer
        self.format = prompt_format

    def with_template_kwargs(self, template_kwargs: Mapping[str, Any]) -> "PromptRenderer":
        """They take precedence over the run's."""
        merged = {**self.format.template_kwargs, **template_kwargs}
        return PromptRenderer(self.tokenizer, replace(self.format, template_kwargs=merged))

    def with_pictures(self, messages: Sequence[Message]) -> list[Message]:
        """An agent's messages, whose images may be in any form. Raises `BadImage`."""
        return with_images_changed(messages, lambda part: self.format.require_pictures().read(part))

    def text(self, messages: Sequence[Message], tools: Schemas = ()) -> str:
        messages = for_template(self.with_pictures(messages))
        if self.format.pictures is None:
            return self._rendered(messages, tools)
        text = self._rendered(in_parts_if_needed(messages, self.tokenizer), tools)
        return self.format.pictures.expanded(text, images_in(messages))

    def _rendered(self, messages: list[Message], tools: Schemas) -> str:
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        options: dict[str, Any] = {"add_generation_prompt": True}
        if tools:
            options["tools"] = list(tools)
        options.update(self.format.template_kwargs)
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except TypeError:
            spelt = with_arguments_as_text(messages)
            if spelt == messages:
                raise
            return str(self.tokenizer.apply_chat_template(spelt, tokenize=False, **options))

    def whole_ids(self, row: Row, tools: Schemas = ()) -> list[int]:
        return self.whole_ids_of([(row, tools)])[0]

    def whole_ids_of(self, prompts: Sequence[tuple[Row, Schemas]], abridge: bool = False) -> list[list[int]]:
        """One call lets the tokenizer use every core. Of several rows, an error may name the wrong one.

        With `abridge`, a prompt that is far over the limit lacks its middle, and is still over the limit.
        """
        try:
            texts = [self.text(row.messages, tools) for row, tools in prompts]
            if abridge:
                texts = [
                    text if row.pictures else abridged(text, self.tokenizer, self.format.max_length)
                    for text, (row, _) in zip(texts, prompts, strict=True)
                ]
            is_plain = self.tokenizer.chat_template is None
            encoded = self.tokenizer(texts, add_special_tokens=is_plain, return_attention_mask=False, verbose=False)
        except PlaceholderError as error:
            raise LockstepError(f"{prompts[0][0].origin}: {error}.") from None
        except Exception as error:  # A template is a program, and can raise anything.
            origin = prompts[0][0].origin
            raise LockstepError(f"{origin}: the chat template cannot render it. {summarize(error)}") from None
        return [self._checked(row, ids) for (row, _), ids in zip(prompts, encoded["input_ids"], strict=True)]

    def _checked(self, row: Row, ids: Sequence[int]) -> list[int]:
        if not ids:
            raise LockstepError(f"{row.origin}: the prompt has no tokens. Give it some text, or remove the row.")
        if max(ids) >= self.format.vocabulary_size:
            raise LockstepError(
                f"{row.origin}: the prompt has the token id {max(ids)}, but the model has "
                f"{self.format.vocabulary_size} embeddings. Check {MODEL}.tokenizer_path."
            )
        return list(ids)

    def ids(self, row: Row, tools: Schemas = ()) -> list[int]:
        [ids] = self.whole_ids_of([(row, tools)], abridge=True)
        limit = self.format.max_length
        if len(ids) <= limit:
            return ids
        self.check_length(row, len(ids))
        head_share = {"left": 0, "right": 1, "middle": 0.5}[self.format.truncation]
        if not row.pictures:
            head = int(limit * head_share)
            return ids[:head] + ids[len(ids) - (limit - head) :]
        try:
            return self.format.require_pictures().cut(ids, self.format.locate(ids, row.pictures), limit, head_share)
        except PlaceholderError as error:
            raise LockstepError(
                f"{row.origin}: {error}. Raise {self.format.limit_key} (now {limit}), make images smaller with "
                "data.mm_processor_kwargs, or set data.filter_overlong_prompts=true."
            ) from None

    def check_length(self, row: Row, length: int) -> None:
        """Refuses a prompt that is over the limit and may not be cut."""
        if length > self.format.max_length and self.format.truncation == "error":
            count = describe_length(length, self.format.max_length)
            raise LockstepError(
                f"{row.origin}: the prompt has {count} tokens, and the limit is {self.format.max_length}. Raise "
                f"{self.format.limit_key}, set data.filter_overlong_prompts=true, or choose a data.truncation."
            )


def in_parts_if_needed(messages: list[Message], tokenizer: Any) -> list[Message]:
    """Some templates for images take only lists of parts, and leave plain text out without a word."""
    if _takes_plain_text(tokenizer):
        return messages
    return [{**message, "content": parts_of(message["content"])} for message in messages]


@functools.lru_cache(maxsize=32)
def _takes_plain_text(tokenizer: Any) -> bool:
    words = "What is there to see?"
    try:
        return words in tokenizer.apply_chat_template([{"role": "user", "content": words}], tokenize=False)
    except Exception:  # A template is a program, and can raise anything.
        return False


@functools.lru_cache(maxsize=32)
def special_tokens_of(tokenizer: Any) -> Mapping[int, str]:
    """A tokenizer builds its table of added tokens anew each time that it is asked."""
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
