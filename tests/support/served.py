"""Tiny models of other families that the servers can run."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import bring_out_hidden_parts, tiny_config, tiny_tokenizer

_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 4}
_GATED_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "beta_fast": 32.0}
# Sizes that the servers' kernels take.
SERVED_SIZES = {
    "qwen3_moe": {**_EXPERTS, "head_dim": 32},
    "qwen3_next": {**_EXPERTS, **_GATED_DELTA, "shared_expert_intermediate_size": 64},
    "glm4_moe": {"moe_intermediate_size": 64, "head_dim": 32},
    "lfm2": {"intermediate_size": 192, "block_multiple_of": 64},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "rope_parameters": {**_YARN, "beta_slow": 1.0}},
}


def save_served(name, folder, **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 4096, **SERVED_SIZES[name]}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name, initializer_range=0.05, **sizes | changes))
    bring_out_hidden_parts(model)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_with_draft_layer(folder):
    """A GLM-4 MoE whose draft layer guesses well, but only with its stored weights and the policy's current head.

    The embeddings drown what the layers add, so the next token follows from the last. The draft layer hands that
    token's embedding on. Its own copies of the embeddings and the head are noise.
    """
    save_served("glm4_moe", folder, num_hidden_layers=3)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    config.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= 2000
    width = config.hidden_size
    layer = {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {f"{name}.weight": torch.randn(config.vocab_size, width) for name in ("embed_tokens", "shared_head.head")}
    layer["eh_proj.weight"] = 100 * torch.eye(width, 2 * width)
    tensors |= {f"model.layers.2.{name}": tensor for name, tensor in layer.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
