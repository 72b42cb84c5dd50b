"""Writes a tiny model as its large relatives are published, beside the plain model that those files stand for."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file

BLOCK = (8, 12)  # Neither divides all of the tiny models' sizes.
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def fp4(code):
    """A sign, two bits of exponent and one of mantissa."""
    exponent, mantissa = code >> 1 & 3, code & 1
    return (-1) ** (code >> 3) * ((1 + mantissa / 2) * 2 ** (exponent - 1) if exponent else mantissa / 2)


def _as_mxfp4(name, weight):
    """Its values are made up."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs))
    exponents = torch.randint(-7, -3, (experts, outputs, inputs // 32))
    values = torch.tensor([fp4(code) for code in codes.flatten().tolist()]).view_as(codes)
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(experts, outputs, -1, 16)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": (exponents + 127).to(torch.uint8)}
    return stored, (values * 2.0 ** exponents.repeat_interleave(32, -1)).mT.contiguous()


def _as_fp8(name, weight):
    if "_proj" not in name or weight.dim() != 2:
        return {name: weight}, weight
    values, plain = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(math.ceil(len(weight) / BLOCK[0]), math.ceil(weight.shape[1] / BLOCK[1]))
    for row in range(len(scales)):
        for column in range(scales.shape[1]):
            block = slice(row * BLOCK[0], (row + 1) * BLOCK[0]), slice(column * BLOCK[1], (column + 1) * BLOCK[1])
            scales[row, column] = weight[block].abs().max() / 448
            values[block] = (weight[block] / scales[row, column]).to(torch.float8_e4m3fn)
            plain[block] = values[block].float() * scales[row, column]
    return {name: values, f"{name}_scale_inv": scales}, plain


def save_quantized(source, folder, quantization, extra=None):
    """Gives the folders of both. `extra` are further weights, for which the model has no place."""
    torch.manual_seed(0)
    convert = _as_mxfp4 if quantization["quant_method"] == "mxfp4" else _as_fp8
    stored, plain = {}, {}
    for name, weight in (load_file(source / "model.safetensors") | (extra or {})).items():
        parts, plain[name] = convert(name, weight)
        stored |= parts
    folders = folder / "quantized", folder / "plain"
    for own, weights in zip(folders, (stored, plain), strict=True):
        shutil.copytree(source, own)
        save_file(weights, own / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
