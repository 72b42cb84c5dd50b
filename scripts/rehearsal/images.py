"""Vision-language models on `meta`, and a prompt with a picture for them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from PIL import Image
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from workers.media.picture import Picture
from workers.media.refs import Media, MediaRef, PictureLayout
from workers.model.family import family_of
from workers.model.vision import packed

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
# The settings of each one's decoder, its tower and the whole.
_SHAPES: dict[str, tuple[dict[str, Any], ...]] = {
    "gemma3": (
        {"head_dim": 16, "tie_word_embeddings": False},
        _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
        {"mm_tokens_per_image": 4, "image_token_index": 9, "boi_token_index": 8, "tie_word_embeddings": False},
    ),
    "qwen2_5_vl": (
        {"rope_parameters": _AXES, "bos_token_id": 0, "eos_token_id": 0},
        _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
        {"image_token_id": 9, "video_token_id": 8, "vision_start_token_id": 7},
    ),
}
MODEL_TYPES = list(_SHAPES)


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    media: Media = ()


def shape_of(model_type: str, sizes: dict[str, Any]) -> PreTrainedConfig:
    text, tower, whole = _SHAPES[model_type]
    return transformers.AutoConfig.for_model(model_type, text_config=sizes | text, vision_config=dict(tower), **whole)


@contextlib.contextmanager
def first_prompt(shape: PreTrainedConfig) -> Iterator[Prompt]:
    """With a picture if the model reads any. Meanwhile every picture has the pixels of the model's sample."""
    vision = family_of(shape).vision
    if vision is None:
        yield Prompt((1, 2, 3))
        return
    pixels, tokens = vision.sample()
    picture = Picture.of_pixels(Image.new("RGB", (1, 1)), 1)
    ref = MediaRef(picture, PictureLayout("", tokens, vision.grid(pixels)), 1, 1 + tokens)
    with (
        patch.object(packed, "pixels_of", lambda *_: pixels),
        patch.object(transformers.Qwen2_5_VLModel, "get_image_features", _qwens_features),
    ):
        yield Prompt((1, *[vision.placeholder] * tokens, 2, 3), (ref,))


def _qwens_features(backbone: Any, values: torch.Tensor, grids: torch.Tensor, **_: Any) -> BaseModelOutputWithPooling:
    """Qwen's tower reads its grids back from the device, where `meta` has no numbers. So its blocks do not run."""
    patches = backbone.visual.patch_embed(values) + grids.sum()
    return BaseModelOutputWithPooling(pooler_output=backbone.visual.merger(patches))
