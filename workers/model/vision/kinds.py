"""How each kind of vision-language model reads pictures. `ModelFamily.vision` gives a model's.

To support another, add a subclass that names its model types. The start-up check compares it with the model's own
forward.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.media.refs import Media
from workers.tokens.arrays import Ints

Pixels = Mapping[str, Any]  # What the image processor gives for one picture.

KINDS: dict[str, type["Vision"]] = {}  # By the type of the whole model's config.


class Features(NamedTuple):
    """Each tensor has a row for every placeholder of the pictures, end to end."""

    embeddings: Tensor
    after_layers: Sequence[Tensor] = ()  # Added to the outputs of the first layers.


class Sample(NamedTuple):
    """A small picture of noise."""

    pixels: Pixels
    tokens: int


class TowerSizes(NamedTuple):
    depth: int = 0
    width: int = 0
    mlp_width: int = 0
    patches_per_token: int = 0


class Vision(ABC):
    decoder_name = "language_model"  # Within the backbone, whose other modules make up the tower.
    attends_both_ways = False  # Whether a run of placeholders also sees its later tokens.
    layers_with_features = 0
    processor_class: str  # Of its image processor, in `transformers`.
    processor_options: tuple[str, ...] = ()  # What the model's processor passes to its image processor.

    def __init_subclass__(cls, model_types: Iterable[str] = ()) -> None:
        KINDS.update(dict.fromkeys(model_types, cls))

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def placeholder(self) -> int:
        return int(self.config.image_token_id)

    @property
    def marker(self) -> int:
        """The token that a chat template writes for a picture."""
        return self.placeholder

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """Those that would announce a picture that is not there."""
        return tuple(sorted({self.placeholder, self.marker}))

    @property
    @abstractmethod
    def patches_per_token(self) -> int:
        """What the tower's blocks read for each placeholder."""

    @property
    def sizes(self) -> TowerSizes:
        tower = self.config.vision_config
        width = getattr(tower, "embed_dim", tower.hidden_size)
        depth = getattr(tower, "depth", None) or tower.num_hidden_layers
        return TowerSizes(depth, width, getattr(tower, "intermediate_size", 4 * width), self.patches_per_token)

    @abstractmethod
    def expansion(self, pixels: Pixels, tokenizer: Any) -> str:
        """The text that takes the marker's place."""

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        return 0, 0

    def positions(self, length: int, media: Media) -> Ints | None:
        """[axes, tokens], or None if a token's position is its place in its sequence."""
        return None

    @abstractmethod
    def encode(self, backbone: Any, pictures: Sequence[Pixels], device: torch.device) -> Features:
        """With one call of each of the tower's blocks, which FSDP needs to be the same on all ranks."""

    @abstractmethod
    def sample(self) -> Sample: ...

    def own_inputs(self, ids: Tensor, pixels: Pixels) -> dict[str, Any]:
        """What the model's own forward takes beside the ids of a sequence with this one picture."""
        return dict(pixels)


class QwenVision(Vision, model_types=["qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe"]):
    processor_class = "Qwen2VLImageProcessorPil"

    @property
    def banned_ids(self) -> tuple[int, ...]:
        return tuple(sorted({self.placeholder, self.config.video_token_id, self.config.vision_start_token_id}))

    @property
    def patches_per_token(self) -> int:
        return int(self.config.vision_config.spatial_merge_size**2)

    def expansion(self, pixels: Pixels, tokenizer: Any) -> str:
        rows, columns = self.grid(pixels)
        return str(tokenizer.convert_ids_to_tokens(self.placeholder)) * rows * columns

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        _, rows, columns = pixels["image_grid_thw"][0].tolist()
        merged = self.config.vision_config.spatial_merge_size
        return rows // merged, columns // merged

    def positions(self, length: int, media: Media) -> Ints:
        """A picture has one time, and its own rows and columns. Text goes on after the highest of them."""
        positions = np.tile(np.arange(length), (3, 1))
        for ref in media:
            first = positions[0, ref.start]
            rows, columns = ref.layout.grid
            positions[:, ref.start : ref.stop] = first + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, ref.stop :] -= rows * columns - max(rows, columns)
        return positions

    def encode(self, backbone: Any, pictures: Sequence[Pixels], device: torch.device) -> Features:
        grids = _joined(pictures, "image_grid_thw", device)
        output = backbone.get_image_features(_joined(pictures, "pixel_values", device), grids, return_dict=True)
        after_layers = getattr(output, "deepstack_features", None) or ()
        return Features(_as_rows(output.pooler_output), [_as_rows(each) for each in after_layers])

    def sample(self) -> Sample:
        tower = self.config.vision_config
        merged = tower.spatial_merge_size
        grid = torch.tensor([[1, 2 * merged, 3 * merged]])
        values = _noise(6 * merged**2, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
        return Sample({"pixel_values": values, "image_grid_thw": grid}, 6)

    def own_inputs(self, ids: Tensor, pixels: Pixels) -> dict[str, Any]:
        return {**pixels, "mm_token_type_ids": (ids == self.placeholder).int()}


class DeepStackVision(QwenVision, model_types=["qwen3_vl", "qwen3_vl_moe"]):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.layers_with_features = len(config.vision_config.deepstack_visual_indexes)


class GemmaVision(Vision, model_types=["gemma3"]):
    attends_both_ways = True
    processor_class = "Gemma3ImageProcessorPil"

    @property
    def marker(self) -> int:
        return int(self.config.boi_token_index)

    @property
    def patches_per_token(self) -> int:
        tower = self.config.vision_config
        return int((tower.image_size // tower.patch_size) ** 2 // self.config.mm_tokens_per_image)

    def expansion(self, pixels: Pixels, tokenizer: Any) -> str:
        start, soft, end = tokenizer.convert_ids_to_tokens([self.marker, self.placeholder, self.config.eoi_token_index])
        one = f"\n\n{start}{soft * self.config.mm_tokens_per_image}{end}\n\n"
        crops = len(pixels["pixel_values"]) - 1
        if not crops:
            return one
        # The words of Gemma's processor, which the model was trained on.
        return f"Here is the original image {one} and here are some crops to help you see better " + " ".join(
            [one] * crops
        )

    def encode(self, backbone: Any, pictures: Sequence[Pixels], device: torch.device) -> Features:
        values = _joined(pictures, "pixel_values", device)
        return Features(_as_rows(backbone.get_image_features(values, return_dict=True).pooler_output))

    def sample(self) -> Sample:
        side = self.config.vision_config.image_size  # Its projector takes no other.
        return Sample({"pixel_values": _noise(1, 3, side, side)}, self.config.mm_tokens_per_image)

    def own_inputs(self, ids: Tensor, pixels: Pixels) -> dict[str, Any]:
        return {**pixels, "token_type_ids": (ids == self.placeholder).int()}


class IdeficsVision(Vision, model_types=["idefics3"]):
    """SmolVLM. A large picture is cut into tiles, which a small copy of the whole follows."""

    decoder_name = "text_model"
    processor_class = "Idefics3ImageProcessorPil"
    processor_options = ("return_row_col_info",)

    @property
    def patches_per_token(self) -> int:
        return int(self.config.scale_factor**2)

    @property
    def _pixels_per_token(self) -> int:
        """Along one side."""
        return int(self.config.vision_config.patch_size * self.config.scale_factor)

    def expansion(self, pixels: Pixels, tokenizer: Any) -> str:
        side = pixels["pixel_values"].shape[-1] // self._pixels_per_token
        tile = tokenizer.convert_ids_to_tokens(self.placeholder) * side**2
        edge = "<fake_token_around_image>"
        columns = range(1, int(pixels["cols"][0][0]) + 1)
        lines = []
        for row in range(1, int(pixels["rows"][0][0]) + 1):
            lines.append("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n")
        tiles = "".join(lines) + "\n" if lines else ""
        return f"{tiles}{edge}<global-img>{tile}{edge}"

    def encode(self, backbone: Any, pictures: Sequence[Pixels], device: torch.device) -> Features:
        values = _joined(pictures, "pixel_values", device, dimension=1)
        return Features(_as_rows(backbone.get_image_features(values, return_dict=True).pooler_output))

    def sample(self) -> Sample:
        side = 2 * self._pixels_per_token
        return Sample({"pixel_values": _noise(1, 1, 3, side, side)}, 4)


class SmolVision(IdeficsVision, model_types=["smolvlm"]):
    """SmolVLM2."""

    processor_class = "SmolVLMImageProcessorPil"


def _joined(pictures: Sequence[Pixels], name: str, device: torch.device, dimension: int = 0) -> Tensor:
    return torch.cat([each[name] for each in pictures], dimension).to(device)


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Models and versions of transformers give one tensor, or one for each picture."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features))


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
