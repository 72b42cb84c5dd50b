"""Real architectures, shrunk and with random weights, and a tokenizer of single characters."""

import copy
import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<end>", "<start>", "<unk>", "<stop>"]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" \n#+-?:{}"]
EOS_IDS = [1, 4]
CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>{{ speaker | default('assistant') }}\n{% endif %}"
)

_SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_SHARED_EXPERTS = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16}
_GATED_DELTA = {
    **_SIZES,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2, "chunk_size": 8}
_IDS = {"initializer_range": 0.15, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}

ARCHITECTURES = {
    "llama": ("llama", {**_SIZES, "tie_word_embeddings": True, "attention_dropout": 0.5}),
    "qwen2": ("qwen2", {**_SIZES, "vocab_size": len(VOCABULARY) + 64}),
    "qwen3": ("qwen3", {**_SIZES, "head_dim": 16}),
    "gpt2": ("gpt2", {"vocab_size": len(VOCABULARY), "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "mistral": ("mistral", {**_SIZES, "sliding_window": 5}),
    "gemma3": (
        "gemma3_text",
        {
            **_SIZES,
            "head_dim": 8,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
            "final_logit_softcapping": 3.0,
        },
    ),
    "granite": ("granite", {**_SIZES, "logits_scaling": 4.0, "attention_multiplier": 0.2}),
    "mixtral": ("mixtral", {**_SIZES, "num_local_experts": 4, "router_jitter_noise": 0.3}),
    "qwen3_moe": ("qwen3_moe", {**_SIZES, **_EXPERTS, "head_dim": 16, "num_experts": 6}),
    # The servers' attention kernels need heads of 32 or more.
    "served": ("llama", {**_SIZES, "hidden_size": 128, "max_position_embeddings": 4096, "tie_word_embeddings": True}),
    # The cap is small enough to matter.
    "gemma2": (
        "gemma2",
        {**_SIZES, "head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_SIZES,
            "head_dim": 8,
            "sliding_window": 6,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": _YARN,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_SIZES,
            **_SHARED_EXPERTS,
            **_LATENT,
            "num_key_value_heads": 4,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "glm4_moe": ("glm4_moe", {**_SIZES, **_SHARED_EXPERTS, "head_dim": 8, "use_qk_norm": True}),
    "qwen3_next": ("qwen3_next", {**_GATED_DELTA, **_QWEN_EXPERTS}),
    "qwen3_5": ("qwen3_5_text", _GATED_DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_GATED_DELTA, **_QWEN_EXPERTS}),
    "nemotron_h": (
        "nemotron_h",
        {
            **_SIZES,
            **_EXPERTS,
            **_MAMBA,
            "num_hidden_layers": 5,
            "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
            "head_dim": 8,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 16,
            "time_step_limit": (0.3, 0.9),
        },
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {**_SIZES, **_EXPERTS, "layer_types": ["full_attention", "conv"], "num_experts": 4, "num_dense_layers": 1},
    ),
    "lfm2": ("lfm2", {**_SIZES, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    # No family knows the layers of these two: Mamba 1, and attention that the model computes itself.
    "jamba": (
        "jamba",
        {
            **_SIZES,
            "num_hidden_layers": 5,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "mamba_d_state": 4,
        },
    ),
    "bloom": ("bloom", {"vocab_size": len(VOCABULARY), "hidden_size": 32, "n_layer": 2, "n_head": 4}),
}
PLAIN = {"jamba", "bloom"}


def tiny_tokenizer(vocabulary=VOCABULARY):
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def tiny_config(name, **changes):
    model_type, options = ARCHITECTURES[name]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**options, **_IDS, **changes}))


def bring_out_hidden_parts(model):
    """As they start, sinks take little weight, and a recurrent layer forgets within a token or two."""
    for name, parameter in model.named_parameters():
        if name.endswith(".sinks"):
            parameter.data = torch.linspace(0, 3, len(parameter))
        elif name.endswith(".A_log"):
            parameter.data = torch.linspace(-4, -1, parameter.numel()).view_as(parameter)
        elif name.endswith((".dt_bias", ".conv1d.bias")):
            parameter.data = torch.linspace(-1, 1, len(parameter))


def save_tiny_model(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name))
    bring_out_hidden_parts(model)
    # Defaults that must never reach the engine, and a second end-of-sequence id that must.
    model.generation_config.update(do_sample=True, repetition_penalty=1.3, top_k=2, eos_token_id=EOS_IDS)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


# Not the policy's. It ends in <end>, which is also the classifier's pad.
REWARD_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_reward_model(kind, folder):
    """`decoder`: one label. `encoder`: three labels, 32 positions and no chat template. `judge`: generative.

    Their ids differ from the policy's.
    """
    torch.manual_seed(1)
    tokenizer = tiny_tokenizer([*SPECIAL, *reversed(VOCABULARY[len(SPECIAL) :])])
    tokenizer.chat_template = None if kind == "encoder" else REWARD_TEMPLATE
    config = tiny_config("served", num_labels=1, pad_token_id=1, tie_word_embeddings=False)
    if kind == "encoder":
        wrapping = processors.TemplateProcessing("<start> $A <end>", special_tokens=[("<start>", 2), ("<end>", 1)])
        tokenizer.backend_tokenizer.post_processor = wrapping
        labels = {0: "bad", 1: "good", 2: "odd"}
        config = transformers.BertConfig(**{**_SIZES, "max_position_embeddings": 32}, **_IDS, id2label=labels)
    loader = transformers.AutoModelForCausalLM if kind == "judge" else transformers.AutoModelForSequenceClassification
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def plain_logits(folder, text):
    """The classifier's outputs for this exact text; a decoder's are read at its last token."""
    model = load_plain(folder, transformers.AutoModelForSequenceClassification)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(text)])
    with torch.no_grad():
        return (model.score(model.model(ids)[0][:, -1]) if hasattr(model, "score") else model(ids).logits)[0]


def load_plain(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
