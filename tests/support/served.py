"""Tiny models of other families that the servers can run."""

import torch
import transformers

from tests.support.models import bring_out_hidden_parts, tiny_config, tiny_tokenizer

_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 4}
_GATED_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "beta_fast": 32.0}
# Sizes that the servers' kernels take.
SERVED_SIZES = {
    "qwen3_moe": {**_EXPERTS, "head_dim": 32},
    "qwen3_next": {**_EXPERTS, **_GATED_DELTA, "shared_expert_intermediate_size": 64},
    "lfm2": {"intermediate_size": 192, "block_multiple_of": 64},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "rope_parameters": {**_YARN, "beta_slow": 1.0}},
}


def save_served(name, folder):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 4096, **SERVED_SIZES[name]}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name, initializer_range=0.05, **sizes))
    bring_out_hidden_parts(model)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
