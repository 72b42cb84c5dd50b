"""A model's image processor. It is always the one that works with PIL, so every machine makes the same pixels."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import transformers
from PIL import Image

from configs.errors import LockstepError, summarize
from configs.schema import ModelConfig
from workers.model.files import reading
from workers.model.vision.kinds import Pixels, Vision

OPTIONS_KEY = "data.mm_processor_kwargs"


def read_processor(settings: ModelConfig, key: str, vision: Vision, options: Mapping[str, Any]) -> str:
    """Its class and its settings, as JSON."""
    with reading(key, settings.path, "the image processor") as path:
        stored = getattr(transformers, vision.processor_class).from_pretrained(path)
    known = sorted(stored.valid_kwargs.__annotations__)
    for name in options:
        if name not in known:
            raise LockstepError(
                f"{OPTIONS_KEY}.{name}: {settings.path} has no such setting. It has {', '.join(known)}."
            )
    try:
        processor = type(stored)(**(json.loads(stored.to_json_string()) | dict(options)))
    except Exception as error:
        raise LockstepError(f"{OPTIONS_KEY} gives no valid image processor. {summarize(error)}") from None
    return json.dumps([type(processor).__name__, json.loads(processor.to_json_string())])


def settings_of(processor: str) -> dict[str, Any]:
    """As `preprocessor_config.json` has them."""
    settings: dict[str, Any] = json.loads(processor)[1]
    return settings


def pixels_of(image: Image.Image, processor: str, vision: Vision, **changes: Any) -> Pixels:
    options = dict.fromkeys(vision.processor_options, True) | changes
    pixels: Pixels = _built(processor)(image, return_tensors="pt", **options)
    return pixels


@functools.lru_cache(maxsize=8)
def _built(processor: str) -> Any:
    kind, settings = json.loads(processor)
    return getattr(transformers, kind)(**settings)
