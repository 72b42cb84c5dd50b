"""Models with random weights, which need no download."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from scripts.benchmarking.workloads import WORDS

# Qwen2.5-1.5B's. As a Llama, which differs only by three biases per layer: Qwen2 would bring its tokenizer class.
DENSE: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
_SMALL = {"vocab_size": 49152, "hidden_size": 512}
# Each has about 100M parameters.
FAMILIES: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        **_SMALL,
        "intermediate_size": 1536,
        "num_hidden_layers": 20,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
    "sinks": {
        "model_type": "gpt_oss",
        **_SMALL,
        "intermediate_size": 512,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "latent": {
        "model_type": "deepseek_v3",
        **_SMALL,
        "intermediate_size": 1536,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 12,
        "first_k_dense_replace": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 256,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
    },
}


def save_tokenizer(folder: Path, size: int) -> None:
    """It has one token per word, and half of its made-up words are numbers."""
    words = ["<end>", "<unknown>", *WORDS]
    words += [str(index) if index % 2 else f"word{index}" for index in range(len(words), size)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()


def save_random_model(folder: Path, shape: dict[str, Any]) -> str:
    save_tokenizer(folder, shape["vocab_size"])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=True, eos_token_id=0)
    config.max_position_embeddings = max(config.max_position_embeddings, 8192)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
