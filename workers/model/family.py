"""All that Lockstep knows of an architecture.

`ModelFamily` reads it from the `transformers` config and model. For a model that it misreads, add a subclass at the
end of this file that names the model's types and overrides what differs:

    class Loud(ModelFamily, model_types=["loud"]):
        @property
        def logit_scale(self) -> float:
            return self.text_config.output_gain
"""

import contextlib
import importlib
import re
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from workers.model.experts.blocks import ExpertBlock
from workers.model.recurrence.scans import Convolution, GatedDelta, Mamba2, Scan
from workers.model.vision.kinds import KINDS, Vision
from workers.tokens.routes import ExpertSizes

_FAMILIES: dict[str, type["ModelFamily"]] = {}
_USUAL_PARTS = ("embed_tokens", "layers", "norm")  # Qwen3-VL has them, and no plan that says so.


def family_of(config: PreTrainedConfig) -> "ModelFamily":
    """A multimodal model without a family of its own has that of its language model."""
    kind = _FAMILIES.get(config.model_type) or _FAMILIES.get(config.get_text_config().model_type, ModelFamily)
    return kind(config)


class PipelineParts(NamedTuple):
    """A backbone's modules, in the order in which they run."""

    before: list[nn.Module]
    layers: list[nn.Module]
    after: list[nn.Module]


class StateMatrices(NamedTuple):
    """What its recurrent layers keep of one sequence. A convolution's last inputs are too few to count."""

    layers: int = 0
    heads: int = 0
    key_size: int = 0
    value_size: int = 0
    chunk: int = 1  # The tokens that a scan takes at a time.

    @property
    def numbers(self) -> int:
        return self.layers * self.heads * self.key_size * self.value_size


class ModelFamily:
    """Properties need only the config. Methods that take a model need none of its weights."""

    def __init_subclass__(cls, model_types: Iterable[str] = ()) -> None:
        """For a multimodal model, name the type of its text config too: a layer knows only that one."""
        _FAMILIES.update(dict.fromkeys(model_types, cls))

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.text_config: Any = config.get_text_config()
        self.vision: Vision | None = KINDS[config.model_type](config) if config.model_type in KINDS else None

    def _field(self, name: str) -> Any:
        return getattr(self.text_config, name, None)

    def _first_field(self, *names: str) -> int:
        """The first of these that is a positive number, or 0."""
        return next((value for value in map(self._field, names) if isinstance(value, int) and value > 0), 0)

    # The kind of model, and its sizes.

    @property
    def architecture(self) -> str:
        """The name of the class that saved it. It may be empty."""
        return self.config.architectures[0] if self.config.architectures else ""

    @property
    def classifies(self) -> bool:
        return self.architecture.endswith("Classification")

    @property
    def vocabulary_size(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def width(self) -> int:
        return int(self.text_config.hidden_size)

    @property
    def depth(self) -> int:
        return self._field("num_hidden_layers") or 0

    @property
    def mlp_width(self) -> int:
        """Of all the experts that one token visits."""
        of_one = self._field("moe_intermediate_size") or self._field("intermediate_size") or 4 * self.width
        return of_one * (self._field("num_experts_per_tok") or 1)

    # Its parts.

    def backbone(self, model: PreTrainedModel) -> PreTrainedModel:
        """The model without its head. For a few classes `base_model` is the whole model."""
        if model.base_model is model and self.head(model) is not None:
            return next(child for child in model.children() if isinstance(child, PreTrainedModel))
        return cast(PreTrainedModel, model.base_model)

    def decoder_in(self, backbone: PreTrainedModel) -> PreTrainedModel:
        """The part that reads tokens: all of it, unless it has a tower that Lockstep can run."""
        return cast(PreTrainedModel, getattr(backbone, self.vision.decoder_name)) if self.vision else backbone

    def decoder(self, model: PreTrainedModel) -> PreTrainedModel:
        return self.decoder_in(self.backbone(model))

    def tower_parts(self, model: PreTrainedModel) -> list[nn.Module]:
        """What only pictures pass through, the projector included."""
        decoder = self.decoder(model)
        return [part for part in self.backbone(model).children() if part is not decoder] if self.vision else []

    def embeddings(self, model: PreTrainedModel) -> nn.Embedding:
        return cast(nn.Embedding, model.get_input_embeddings())

    def layers(self, model: nn.Module) -> list[nn.Module]:
        """The repeated blocks, a tower's too: the members of the outermost module lists."""
        layers = []
        for child in model.children():
            if isinstance(child, nn.ModuleList):
                layers += [layer for layer in child if not isinstance(layer, nn.ModuleList | nn.Embedding)]
            else:
                layers += self.layers(child)
        return layers

    @property
    def layers_with_one_input(self) -> list[tuple[str, ...]]:
        """Linear layers of one module that are usually given the same tensor."""
        return [("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj")]

    def towers(self, model: nn.Module) -> tuple[str, ...]:
        """How the names start of the parts that no text passes through, such as a vision tower and its projector."""
        decoder_name = self.vision.decoder_name if self.vision else "language_model"
        for name, module in model.named_modules():
            if hasattr(module, decoder_name):
                prefix = f"{name}." if name else ""
                others = [own for own, _ in module.named_children() if own not in (decoder_name, "lm_head")]
                return tuple(f"{prefix}{own}." for own in others)
        return ()

    def language_model_name(self, wrapper: PreTrainedModel) -> str:
        """Of the backbone for text, within a multimodal model."""
        decoder = wrapper.get_decoder()
        return next(name for name, module in wrapper.named_modules() if module is decoder)

    def drop_prediction_layers(self) -> None:
        """Makes the config promise no layers for multi-token prediction."""
        if self._field("num_nextn_predict_layers"):
            self.text_config.num_nextn_predict_layers = 0

    # Its head.

    def head(self, model: PreTrainedModel) -> nn.Linear | None:
        """A backbone and a classifier have none."""
        return cast(nn.Linear | None, model.get_output_embeddings())

    def classifier_head_name(self, classifier: PreTrainedModel) -> str:
        return "score" if hasattr(classifier, "score") else "classifier"

    @property
    def logit_scale(self) -> float:
        """What the head's outputs are multiplied by, before the cap."""
        return (self._field("logit_scale") or 1.0) / (self._field("logits_scaling") or 1.0)

    @property
    def logit_cap(self) -> float | None:
        return cast(float | None, self._field("final_logit_softcapping"))

    # Its attention.

    @property
    def attention_config(self) -> Any:
        """Where the attention over tokens is chosen. A tower keeps its own."""
        return self.text_config if self.vision else self.config

    @property
    def heads(self) -> int:
        return self._field("num_attention_heads") or 0

    @property
    def key_heads(self) -> int:
        return self._field("num_key_value_heads") or self.heads

    @property
    def head_size(self) -> int:
        """Of queries and keys."""
        return self._field("qk_head_dim") or self._field("head_dim") or self.width // max(self.heads, 1)

    @property
    def value_size(self) -> int:
        return self._field("v_head_dim") or self.head_size

    @property
    def latent_width(self) -> int:
        """What latent attention expands a token's keys and values from. 0 for any other attention."""
        rank = self._field("kv_lora_rank")
        return rank + (self._field("qk_rope_head_dim") or 0) if rank else 0

    @property
    def needs_eager_attention(self) -> bool:
        """SDPA has no cap on attention's logits, and some versions of transformers drop it without a word."""
        return bool(self._field("attn_logit_softcapping"))

    def window_of(self, attention: Any) -> int | None:
        """From the config, as the model's own mask is: some models never pass it to their attention function."""
        kinds = self.layer_kinds
        if kinds and kinds[attention.layer_idx] != "sliding_attention":
            return None
        return self._field("sliding_window") or None

    @contextlib.contextmanager
    def narrowed_window(self, size: int) -> Iterator[None]:
        """Brings a sliding window within reach of a short sample."""
        window = self._field("sliding_window")
        if window:
            self.text_config.sliding_window = size
        try:
            yield
        finally:
            if window:
                self.text_config.sliding_window = window

    # Its kinds of layers, and the recurrent ones.

    @property
    def layer_kinds(self) -> list[str]:
        """One for each layer, or none if they are all alike."""
        return list(self._field("layer_types") or ())

    @property
    def kinds_without_attention(self) -> set[str]:
        """Those whose tokens meet only in `scans`, or not at all."""
        return set()

    @property
    def layers_without_attention(self) -> int:
        return sum(kind in self.kinds_without_attention for kind in self.layer_kinds)

    @property
    def unpackable_layer_kinds(self) -> set[str]:
        """Such as unknown recurrent layers, whose state would run on from one packed sequence into the next."""
        return set(self.layer_kinds) - {"full_attention", "sliding_attention"} - self.kinds_without_attention

    @property
    def scans(self) -> tuple[type[Scan], ...]:
        """All the ways in which its layers carry a state from token to token."""
        return ()

    @property
    def code(self) -> ModuleType:
        """The modeling file of its language model."""
        return importlib.import_module(type(self.text_config).__module__.replace(".configuration_", ".modeling_"))

    @property
    def state_matrices(self) -> StateMatrices:
        return StateMatrices()

    # Its experts.

    @property
    def expert_sizes(self) -> ExpertSizes | None:
        """None for a dense model."""
        experts = self._first_field("num_local_experts", "num_experts", "n_routed_experts")
        chosen = self._first_field("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        return ExpertSizes(self.depth, experts, chosen) if experts > 1 and chosen else None

    @property
    def visited_share(self) -> float:
        """Of a layer's experts, by one token."""
        sizes = self.expert_sizes
        return sizes.chosen / sizes.experts if sizes else 1

    def expert_blocks(self, model: nn.Module) -> list[ExpertBlock]:
        """Those whose experts follow the experts interface of `transformers`, and have a router beside them."""
        sizes = self.expert_sizes
        towers = self.towers(model)
        blocks = []
        for name, module in model.named_modules():
            children = dict(module.named_children())
            router = children.get("gate") or children.get("router")
            layer = re.search(r"\.(\d+)\b", name)
            if sizes and router and layer and "experts" in children and not name.startswith(towers):
                block = ExpertBlock(int(layer[1]), router, children["experts"])
                if hasattr(block.stacked, "has_gate") and block.stacked.num_experts == sizes.experts:
                    blocks.append(block)
        return blocks

    def is_of_experts(self, name: str) -> bool:
        """Whether a module or a weight is one that tokens are routed to, or lies within one."""
        return re.search(r"\.experts\b", name) is not None

    def fused_experts(self, model: nn.Module) -> dict[str, bool]:
        """The weights that hold all of a layer's experts, by name: whether they are [experts, in, out]."""
        found = {}
        for module_name, module in model.named_modules():
            if "Experts" in type(module).__name__:
                for name, weight in module.named_parameters(module_name, recurse=False):
                    if weight.dim() == 3:
                        found[name] = getattr(module, "is_transposed", False)
        return found

    @property
    def parts_of_fused_experts(self) -> dict[str, list[tuple[str, ...]]]:
        """The layers that such a weight stands for, each with the names that it has in models' files."""
        return {"gate_up_proj": [("gate_proj", "w1"), ("up_proj", "w3")], "down_proj": [("down_proj", "w2")]}

    # Its positions.

    @property
    def position_limit(self) -> int | None:
        limit: int | None = self._field("max_position_embeddings")
        rope = self._field("rope_parameters") or {}
        if limit and rope.get("rope_type") == "yarn":
            stretched = rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)
            return max(limit, int(stretched))
        return limit

    def positions_depend_on_length(self, max_length: int) -> bool:
        """Whether the longest sequence of a pass can change how the others' positions are encoded."""
        rope = self._field("rope_parameters") or {}
        return rope.get("rope_type") == "longrope" and max_length > rope["original_max_position_embeddings"]

    # How it splits over devices.

    @property
    def tensor_plan(self) -> dict[str, str]:
        """Styles by the names of the layers' modules, with * for the number. TP never splits an expert."""
        plan = self.text_config.base_model_tp_plan or {}
        return {name: style for name, style in plan.items() if ".*." in name and not self.is_of_experts(name)}

    @property
    def tensor_plan_splits_attention(self) -> bool:
        """Sequence parallelism needs it: a plan for the MLP alone would leave attention without the others' tokens."""
        return any(re.search(r"\.(q|qkv|q_b)_proj$", name) for name in self.tensor_plan)

    @property
    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism divides, by the words that a message uses."""
        sizes = {
            "attention heads": self._field("num_attention_heads"),
            "key-value heads": self._field("num_key_value_heads"),
            "MLP units": self._field("intermediate_size"),
        }
        return {what: size for what, size in sizes.items() if isinstance(size, int)}

    @property
    def pipeline_plan(self) -> list[str]:
        """The names of the decoder's modules in order, `layers` among them. Empty if it cannot be cut into stages."""
        names = list(self.text_config.base_model_pp_plan or (_USUAL_PARTS if self.vision else ()))
        return names if "layers" in names else []

    def pipeline_parts(self, model: PreTrainedModel) -> PipelineParts:
        decoder = self.decoder(model)
        modules = [decoder.get_submodule(name) for name in self.pipeline_plan]
        at = self.pipeline_plan.index("layers")
        return PipelineParts([*modules[:at], *self.tower_parts(model)], list(modules[at].children()), modules[at + 1 :])


class GatedDeltaHybrid(ModelFamily, model_types=["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]):
    @property
    def layers_with_one_input(self) -> list[tuple[str, ...]]:
        of_gated_delta = [("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba")]
        return [*super().layers_with_one_input, *of_gated_delta]

    @property
    def kinds_without_attention(self) -> set[str]:
        return {"linear_attention"}

    @property
    def scans(self) -> tuple[type[Scan], ...]:
        return (Convolution, GatedDelta) if self.layers_without_attention else ()

    @property
    def state_matrices(self) -> StateMatrices:
        config = self.text_config
        sizes = (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
        return StateMatrices(self.layers_without_attention, *sizes, chunk=64)


class NemotronH(ModelFamily, model_types=["nemotron_h"]):
    @property
    def kinds_without_attention(self) -> set[str]:
        return {"linear_attention", "mlp", "moe"}

    @property
    def scans(self) -> tuple[type[Scan], ...]:
        return (Convolution, Mamba2) if "linear_attention" in self.layer_kinds else ()

    @property
    def state_matrices(self) -> StateMatrices:
        config = self.text_config
        sizes = (config.mamba_num_heads, config.ssm_state_size, config.mamba_head_dim)
        return StateMatrices(self.layer_kinds.count("linear_attention"), *sizes, chunk=config.chunk_size)


class Lfm2(ModelFamily, model_types=["lfm2", "lfm2_moe"]):
    @property
    def kinds_without_attention(self) -> set[str]:
        return {"conv"}

    @property
    def scans(self) -> tuple[type[Scan], ...]:
        return (Convolution,) if self.layers_without_attention else ()
