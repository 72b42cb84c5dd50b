"""The sizes of large published models, for dry runs. Of a vision-language model, only its language model."""

import re

import transformers


def _sizes(width, depth, heads, key_heads, **others):
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"hidden_size": width, "num_hidden_layers": depth} | attention | others


def _experts(count, chosen, width):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


_WIDE_HYBRID = {"shared_expert_intermediate_size": 1024, "linear_num_value_heads": 64}
_KIMI = {"n_routed_experts": 384, "vocab_size": 163840, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
# By a pattern of the name: the type, what differs from its defaults, and the billions of parameters.
MODELS = {
    r"Qwen3-(VL-)?8B": ("qwen3", _sizes(4096, 36, 32, 8, intermediate_size=12288), 8),
    r"Qwen3-(VL-)?32B": ("qwen3", _sizes(5120, 64, 64, 8, intermediate_size=25600), 33),
    r"Qwen2\.5-32B": ("qwen2", _sizes(5120, 64, 40, 8, intermediate_size=27648, vocab_size=152064), 33),
    r"Qwen3-(VL-)?30B": ("qwen3_moe", _sizes(2048, 48, 32, 4, head_dim=128) | _experts(128, 8, 768), 31),
    r"Qwen3-(VL-)?235B": ("qwen3_moe", _sizes(4096, 94, 64, 4, head_dim=128) | _experts(128, 8, 1536), 235),
    r"Qwen3-Next-80B": ("qwen3_next", {}, 80),
    r"Qwen3\.5-27B": ("qwen3_5_text", _sizes(5120, 64, 24, 4, intermediate_size=17408, linear_num_value_heads=48), 27),
    r"Qwen3\.5-35B": ("qwen3_5_moe_text", {}, 35),
    r"Qwen3\.5-122B": ("qwen3_5_moe_text", _sizes(3072, 48, 32, 2) | _experts(256, 8, 1024) | _WIDE_HYBRID, 122),
    r"Qwen3\.5-397B": ("qwen3_5_moe_text", _sizes(4096, 60, 32, 2) | _experts(512, 10, 1024) | _WIDE_HYBRID, 396),
    r"DeepSeek-V3": ("deepseek_v3", {}, 671),
    r"Kimi-K2": ("deepseek_v3", _sizes(7168, 61, 64, 64) | _KIMI, 1026),
}


def published(name):
    """Its config and its billions of parameters, or None."""
    for pattern, (kind, sizes, billions) in MODELS.items():
        if re.search(pattern, name):
            options = {"dtype": "bfloat16", "max_position_embeddings": 131072}
            return transformers.AutoConfig.for_model(kind, **sizes, **options), billions
    return None
