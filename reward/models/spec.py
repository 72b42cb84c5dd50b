"""What a reward model is and how it reads text, from its small files alone."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from configs.components import ModelSection
from configs.errors import LockstepError, summarize
from configs.schema import DataConfig, RewardModelConfig
from reward.score import CannotScore
from rollout.content import images_in, text_of
from rollout.engines.servers.sizes import check_split_heads
from rollout.markers import defused, turn_markers, with_texts_changed
from rollout.prompts import in_parts_if_needed, special_tokens_of
from workers.media.picture import Picture
from workers.media.refs import Media, PlaceholderError
from workers.model import files
from workers.model.family import family_of
from workers.model.vision.kinds import KINDS
from workers.model.vision.processor import read_processor
from workers.model.vision.tokens import PictureTokens
from workers.parallel.layout_check import check_split_experts

_read_tokenizer = functools.cache(files.read_tokenizer)


class ModelInput(NamedTuple):
    ids: list[int]
    truncated: bool
    media: Media = ()


@dataclass(frozen=True)
class RewardModelSpec:
    key: str
    config: RewardModelConfig
    labels: tuple[str, ...]  # Empty for a generative model.
    independent_labels: bool
    vocabulary_size: int
    prompt_length: int
    longest_context: int | None  # What the model, or max_model_len, allows.
    stop_ids: tuple[int, ...]
    pictures: PictureTokens | None = None  # None if it is shown no images.

    @classmethod
    def read(cls, section: ModelSection) -> "RewardModelSpec":
        key, config = section
        rollout = section.config.rollout
        path_key = f"{section.key}.model_path"
        model = files.load_model_config(config.model, path_key)
        if rollout.name == "embedded":  # It casts every weight to one dtype. A server has the kernels for such weights.
            advice = f"Set {key}.rollout.name to vllm or sglang, or give the unquantized model."
            files.refuse_quantized(config.model.path, path_key, advice)
        check_split_experts(rollout, f"{key}.rollout", model)
        check_split_heads(rollout, f"{key}.rollout", model)
        tokenizer = _tokenizer(section)
        family = family_of(model)
        architecture = family.architecture
        classifies = architecture.endswith("ForSequenceClassification")
        if architecture:
            generates = architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        else:
            generates = type(model) in MODEL_FOR_CAUSAL_LM_MAPPING
        if not classifies and not generates:
            raise LockstepError(
                f"{path_key}: {config.model_path} is a {architecture}. A reward model must be a sequence classifier "
                "(...ForSequenceClassification) or a causal language model."
            )
        if classifies and rollout.name == "sglang" and rollout.pipeline_model_parallel_size > 1:
            raise LockstepError(
                f"{key}.rollout.pipeline_model_parallel_size must be 1: SGLang's classifiers have no pipeline stages. "
                "Use tensor_model_parallel_size, or vllm."
            )
        positions = family.position_limit
        if classifies:  # Some encoders keep a few positions to themselves, which only the tokenizer knows.
            positions = min(positions or tokenizer.model_max_length, tokenizer.model_max_length)
        if rollout.max_model_len and positions and rollout.max_model_len > positions:
            raise LockstepError(
                f"{key}.rollout.max_model_len={rollout.max_model_len}, but the model has {positions} positions."
            )
        labels: tuple[str, ...] = ()
        stop_ids: tuple[int, ...] = ()
        if classifies:
            names: Mapping[Any, str] = model.id2label or {}
            labels = tuple(str(names[index]) for index in range(len(names)))
        elif not rollout.ignore_eos:
            stop_ids = files.eos_ids(config.model, model, tokenizer, path_key)
        spec = cls(
            key=key,
            config=config,
            labels=labels,
            independent_labels=getattr(model, "problem_type", None) == "multi_label_classification",
            vocabulary_size=family.vocabulary_size,
            prompt_length=rollout.prompt_length,
            longest_context=rollout.max_model_len or positions,
            stop_ids=stop_ids,
        )
        return spec.seeing_images(f"{key}.rollout.limit_images is set") if rollout.limit_images else spec

    def seeing_images(self, why: str) -> "RewardModelSpec":
        settings = self.config.model
        key = f"{self.key}.model_path"
        vision = family_of(files.load_model_config(settings, key)).vision
        if self.labels or not vision:
            raise LockstepError(
                f"{why}, but {settings.path} reads text only here. Images need a generative model of one of the types "
                f"{', '.join(KINDS)}."
            )
        tokenizer = copy.deepcopy(_tokenizer(ModelSection(self.key, self.config)))
        files.take_processors_template(tokenizer, settings.path, key)
        limit = (self.config.rollout.limit_images, f"{self.key}.rollout.limit_images")
        processor = read_processor(settings, key, vision, {})
        return replace(
            self, pictures=PictureTokens(vision, processor, {}, tokenizer, DataConfig.max_image_pixels, *limit)
        )

    def with_room_for(self, input_tokens: int) -> "RewardModelSpec":
        """As far as the model allows."""
        return replace(self, prompt_length=max(self.prompt_length, input_tokens))

    @property
    def context_length(self) -> int:
        wanted = self.prompt_length + self.config.rollout.response_length
        return min(self.longest_context or wanted, wanted)

    @property
    def tokenizer(self) -> Any:
        """Read once in each process that needs it."""
        return self.pictures.tokenizer if self.pictures else _tokenizer(ModelSection(self.key, self.config))

    @property
    def input_limit(self) -> int:
        """A generative model keeps room for its reply: response_length tokens, but at most half of the context."""
        if self.labels:
            return self.context_length
        reply_tokens = min(self.config.rollout.response_length, self.context_length // 2)
        return min(self.prompt_length, self.context_length - reply_tokens)

    def plain(self, value: Any) -> Any:
        """Text, or messages, that cannot end or fake a turn of this model's."""
        markers = turn_markers(self.tokenizer)
        return with_texts_changed(value, lambda text: defused(text, markers))

    def encode(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[int]:
        """Without a chat template, the messages' text with blank lines between."""
        tokenizer = self.tokenizer
        try:
            if tokenizer.chat_template is None:
                return list(tokenizer.encode("\n\n".join(text_of(message) for message in messages), verbose=False))
            options = {"add_generation_prompt": not self.labels, **template_options}
            given = in_parts_if_needed(list(map(dict, messages)), tokenizer) if self.pictures else list(messages)
            text = tokenizer.apply_chat_template(given, tokenize=False, **options)
            if self.pictures:
                text = self.pictures.expanded(text, images_in(messages))
            return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        except Exception as error:  # A template is a program, and can raise anything.
            raise CannotScore(f"cannot render the conversation with its template. {summarize(error)}") from None

    def check(self, ids: Sequence[int]) -> None:
        if not ids or not all(type(token) is int and 0 <= token < self.vocabulary_size for token in ids):
            raise CannotScore(f"got an input with no tokens, or with ids outside 0..{self.vocabulary_size - 1}.")

    def locate(self, ids: Sequence[int], pictures: Sequence[Picture]) -> Media:
        try:
            return self.pictures.locate(ids, pictures) if self.pictures else ()
        except PlaceholderError as error:
            raise CannotScore(f"cannot take its input: {error}.") from None

    def fit(self, ids: list[int], pictures: Sequence[Picture] = ()) -> ModelInput:
        self.check(ids)
        media = self.locate(ids, pictures)
        limit = self.input_limit
        rule = self.config.truncation
        if len(ids) <= limit:
            return ModelInput(ids, False, media)
        if rule == "error":
            raise CannotScore(
                f"takes {limit} tokens, but got {len(ids)}. Raise prompt_length, response_length or max_model_len "
                f"under {self.key}.rollout, or choose a cut with {self.key}.truncation."
            )
        if rule == "auto":
            rule = "left" if self.labels else "middle"
        if self.pictures and media:
            try:
                ids = self.pictures.cut(ids, media, limit, 0.5 if rule == "middle" else 0)
            except PlaceholderError as error:
                raise CannotScore(f"takes {limit} tokens, but {error}.") from None
            return ModelInput(ids, True, self.locate(ids, pictures))
        if rule == "middle":
            head = limit // 2
        elif ids[0] in special_tokens_of(self.tokenizer):  # An encoder reads its score from the first token.
            head = 1
        else:
            head = 0
        tail = limit - head
        return ModelInput(ids[:head] + ids[len(ids) - tail :], True)


def _tokenizer(section: ModelSection) -> Any:
    model = section.config.model
    fix = "Save the model's tokenizer beside it."
    return _read_tokenizer(model.path, model.trust_remote_code, f"{section.key}.model_path", fix)
