"""Tiny vision-language models with their own processors, pictures for them, and their own forward."""

import base64
import dataclasses
import io
import json
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tests.support import plain
from tests.support.agents import CHATML, ROW, byte_tokenizer
from tests.support.command import read_lines, read_metrics, read_tensors, toy_settings
from tests.support.models import EOS_IDS, SPECIAL, VOCABULARY, bring_out_hidden_parts, load_plain
from workers.media.picture import Picture
from workers.model.family import family_of
from workers.model.vision.tokens import PictureTokens

MAIN = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3"]
RELATED = ["qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "smolvlm"]

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_MARKUP = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_MARKUP += ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
_MARKUP += ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
TOKENS = [*VOCABULARY, "\n\n", "\n\n\n", "\n\n\n\n", *_MARKUP]
ID = {token: index for index, token in enumerate(TOKENS)}
_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)

# The servers' attention kernels need heads of 32 or more.
_TEXT = {"vocab_size": len(TOKENS), "hidden_size": 128, "intermediate_size": 48, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_TEXT |= {"initializer_range": 0.08, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_QWEN3 = _TEXT | {"head_dim": 32, "rope_parameters": _AXES | {"mrope_interleaved": True}}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_HYBRID = _QWEN3 | {"layer_types": ["linear_attention", "full_attention"] * 2}
_HYBRID |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_HYBRID |= {"rope_parameters": _QWEN3["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_TOWER = {"hidden_size": 64, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 128}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DEEP_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_SIGLIP = _TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2}
_QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
_QWEN_IDS |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
_GEMMA_IDS = {"image_token_index": ID["<image_soft_token>"], "mm_tokens_per_image": 9}
_GEMMA_IDS |= {"boi_token_index": ID["<start_of_image>"], "eoi_token_index": ID["<end_of_image>"]}
# The window is shorter than an image.
_GEMMA = _TEXT | {"head_dim": 32, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SMOL = (_TEXT | {"model_type": "llama"}, _SIGLIP | {"image_size": 16}, {"image_token_id": ID["<image>"]})
_SMOL[2].update(scale_factor=2, pad_token_id=0)
_CONFIGS = {
    "qwen2_vl": (
        _TEXT | {"rope_parameters": _AXES},
        {"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "patch_size": 4, "mlp_ratio": 1},
        _QWEN_IDS,
    ),
    "qwen2_5_vl": (
        _TEXT | {"rope_parameters": _AXES},
        _QWEN_TOWER | {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]},  # SGLang takes no other.
        _QWEN_IDS,
    ),
    "qwen3_vl": (_QWEN3, _DEEP_TOWER, _QWEN_IDS),
    "qwen3_vl_moe": (_QWEN3 | _EXPERTS, _DEEP_TOWER, _QWEN_IDS),
    "qwen3_5": (_HYBRID, _QWEN3_TOWER, _QWEN_IDS),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN3_TOWER, _QWEN_IDS),
    "gemma3": (_GEMMA, _SIGLIP | {"image_size": 24, "vision_use_head": False}, _GEMMA_IDS),
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2, **_HALVES}
_QWEN_PIXELS |= {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1600}}
_SMOL_PIXELS = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, **_HALVES}
_PROCESSORS = {
    "qwen2_vl": ("Qwen2VLProcessor", _QWEN_PIXELS, {}),
    "qwen2_5_vl": (
        "Qwen2_5_VLProcessor",
        _QWEN_PIXELS | {"patch_size": 14, "size": {"shortest_edge": 4000, "longest_edge": 20000}},
        {},
    ),
    "gemma3": (
        "Gemma3Processor",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}, **_HALVES},
        {"image_seq_length": 9},
    ),
    "idefics3": (
        "Idefics3Processor",
        {"image_processor_type": "Idefics3ImageProcessor", **_SMOL_PIXELS},
        {"image_seq_len": 4},
    ),
    "smolvlm": (
        "SmolVLMProcessor",
        {"image_processor_type": "SmolVLMImageProcessor", **_SMOL_PIXELS},
        {"image_seq_len": 4},
    ),
}


def _tokenizer(name):
    backend = Tokenizer(models.WordLevel(ID, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n{1,4}|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    marker = "<|vision_start|><|image_pad|><|vision_end|>" if "qwen" in name else "<image>"
    named = {}
    if name == "gemma3":
        marker = "<start_of_image>"
        named = {"boi_token": marker, "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", extra_special_tokens=named
    )
    tokenizer.add_tokens([*SPECIAL, *_MARKUP], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    return tokenizer


def save_tiny_vlm(name, folder):
    torch.manual_seed(0)
    text, tower, own = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(name, text_config=dict(text), vision_config=dict(tower), **own)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    bring_out_hidden_parts(model)
    for weight_name, weight in model.named_parameters():
        if "projection_weight" in weight_name or "connector" in weight_name:  # Gemma's starts at zero.
            torch.nn.init.normal_(weight, std=0.1)
    model.generation_config.update(eos_token_id=EOS_IDS)
    model.save_pretrained(folder)
    if name == "gemma3":  # As the published files name the tower's weights.
        weights = load_file(folder / "model.safetensors")
        named = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        save_file(named, folder / "model.safetensors", {"format": "pt"})
    _tokenizer(name).save_pretrained(folder)
    kind, pixels, settings = _PROCESSORS.get(name, ("Qwen3VLProcessor", _QWEN_PIXELS, {}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"processor_class": kind, **pixels}))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": kind, **settings}))
    if "qwen" in name:
        video = {key: value for key, value in pixels.items() if key != "image_processor_type"}
        video["video_processor_type"] = "Qwen3VLVideoProcessor" if "qwen3" in name else "Qwen2VLVideoProcessor"
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video))


def own_processor(folder):
    """Without the part for video, which needs torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    parts = {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    if "video_processor" in kind.get_attributes():
        parts["video_processor"] = None
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch(f"{kind.__module__}.num2words", True, create=True),
    ):
        return kind(**parts, **settings)


def own_prompt(processor, messages, images, **options):
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pictures = [images] if images else None
    return processor(text=[text], images=pictures, add_special_tokens=False, **options)["input_ids"][0]


def load_vlm(folder):
    return load_plain(folder, transformers.AutoModelForImageTextToText)


def banned_ids(model):
    names = {"gemma3": ["<start_of_image>", "<image_soft_token>"], "idefics3": ["<image>"], "smolvlm": ["<image>"]}
    of_qwen = ["<|vision_start|>", "<|image_pad|>", "<|video_pad|>"]
    return [ID[token] for token in names.get(model.config.model_type, of_qwen)]


def own_inputs(model, processor, ids, images):
    inputs = {"input_ids": torch.tensor([list(ids)]), "use_cache": False}
    if images:
        inputs |= processor.image_processor([images], return_tensors="pt")
        inputs.pop("num_crops", None)
        is_image = (inputs["input_ids"] == model.config.image_token_id).int()
        if "qwen" in model.config.model_type:
            inputs["mm_token_type_ids"] = is_image
        elif model.config.model_type == "gemma3":
            inputs["token_type_ids"] = is_image
    return inputs


def own_log_probs(model, processor, prompt, response, mask, images, bans=True):
    """Of the sampled tokens, by the model's own forward on this one sequence, among the tokens that it may sample."""
    logits = model(**own_inputs(model, processor, [*prompt, *response], images)).logits[0, len(prompt) - 1 : -1]
    every = (logits.index_fill(1, torch.tensor(banned_ids(model)), -1e9) if bans else logits).log_softmax(-1)
    return every.gather(1, torch.tensor(list(response))[:, None])[torch.tensor(list(mask)) > 0, 0]


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


# The first two differ only by their pictures, and the third has the first's again.
ROWS = [
    ("<image>what is it", [(1, (24, 16))]),
    ("<image>what is it", [(2, (24, 16))]),
    ("one <image> two\n<image>", [(3, (16, 40)), (1, (24, 16))]),
    ("no picture", []),
]


def vision_settings(folder, model):
    settings = toy_settings(folder, model, len(ROWS)) | {"data.max_prompt_length": 120}
    lines = []
    for text, pictures in ROWS:
        for seed, size in pictures:
            noise(seed, size).save(folder / f"{seed}.png")
        row = {"prompt": [{"role": "user", "content": text}], "images": [f"{seed}.png" for seed, _ in pictures]}
        lines.append(json.dumps(row | {"data_source": "toy", "reward_model": {"ground_truth": "1"}}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return settings


def images_of(line, dumps):
    return [Image.open(dumps / "images" / name) for name in (*line["prompt_images"], *line["response_images"])]


def log_probs_of(line, model, processor, dumps, bans=True):
    tokens = (line["prompt_ids"], line["response_ids"], line["response_mask"])
    return own_log_probs(model, processor, *tokens, images_of(line, dumps), bans)


def assert_exact_step(folder, model):
    """The engine's log-probs, the reference's, and the gradient of each tensor."""
    processor, own = own_processor(model), load_vlm(model)
    lines = read_lines(folder / "rollouts/1.jsonl")
    log_probs = [log_probs_of(line, own, processor, folder / "rollouts") for line in lines]
    for line, expected in zip(lines, log_probs, strict=True):
        sampled = torch.tensor(line["rollout_log_probs"])[torch.tensor(line["response_mask"]) > 0]
        torch.testing.assert_close(sampled, expected.detach(), atol=2e-4, rtol=0)
    metrics = read_metrics(folder / "run")[1]
    assert metrics["training/rollout_probs_diff_max"] < 1e-4 and metrics["actor/kl_loss"] < 1e-7

    advantages = plain.grpo([line["score"] for line in lines], [line["uid"].rsplit("_", 2)[0] for line in lines])
    total = sum(-advantage * each.sum() for advantage, each in zip(advantages, log_probs, strict=True))
    (total / sum(map(len, log_probs))).backward()
    saved = read_tensors(folder / "run/global_step_1/actor/optimizer")
    ours = {name[6:-8]: tensor * 10 for name, tensor in saved.items() if name.endswith(".exp_avg")}
    theirs = {name: each.grad for name, each in own.named_parameters()}
    plain.assert_tensors_agree(ours, theirs, 3e-4)
    return theirs


def picture_tokens(folder=None, limit=None):
    """Of a tiny Qwen3-VL. Without its folder, with a tokenizer of bytes and the real chat template."""
    if folder:
        tokenizer, config = (
            transformers.AutoTokenizer.from_pretrained(folder),
            transformers.AutoConfig.from_pretrained(folder),
        )
    else:
        tokenizer = byte_tokenizer("qwen3_vl", [*CHATML, *_MARKUP[:4]])
        ids = {name: tokenizer.convert_tokens_to_ids(TOKENS[index]) for name, index in _QWEN_IDS.items()}
        config = transformers.Qwen3VLConfig(vision_config=_DEEP_TOWER, **ids)
    processor = json.dumps(["Qwen2VLImageProcessorPil", _QWEN_PIXELS])
    return PictureTokens(family_of(config).vision, processor, {}, tokenizer, 10_000, limit, "the limit")


def row_with(*images):
    parts = [{"type": "image", "image": Picture.of_pixels(image, 10_000)} for image in images]
    return dataclasses.replace(ROW, messages=[{"role": "user", "content": [*parts, {"type": "text", "text": "hi"}]}])
