"""Compiles a model's layers one by one, for any number of tokens.

Layers of one class share their graphs: two before attention and two after it. Tree attention is compiled on its own.
FSDP's hooks and recomputation stay outside, so a layer runs the same kernels whether it is recomputed or not.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from configs.roles import RoleSpec
from workers.cluster.devices.device import Device
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.files import load_model_config

# Those whose compiled layers the tests compare with plain code.
MODEL_TYPES = ("gemma2", "gemma3_text", "granite", "llama", "mistral", "qwen2", "qwen3")
_SETTINGS = {
    "recompile_limit": 64,  # The roles of a process share it, each with and without gradients.
    "skip_fsdp_guards": False,  # Sharded modules do change: an adapter is switched off for the reference.
    "specialize_float": True,  # A norm's epsilon would be an input, on the host.
}


def compiles_on(device_type: str) -> bool:
    return device_type == "cuda"


def is_wanted(spec: RoleSpec, device_type: str) -> bool:
    return spec.sharding.use_torch_compile and compiles_on(device_type)


def obstacle(device: Device, spec: RoleSpec, fast_paths: FastPaths) -> str:
    """Why a role's layers cannot be compiled. Empty if they can."""
    model_type = family_of(load_model_config(spec.model, spec.path_key)).text_config.model_type
    layout = spec.layout
    obstacles = {
        f"{model_type} is not among {', '.join(MODEL_TYPES)}": model_type not in MODEL_TYPES,
        "it takes the plain path": not fast_paths.packing,
        "it reads images": spec.model.use_images,
        "it uses TP, PP or CP": max(layout.tensor, layout.pipeline, layout.context) > 1,
        "it offloads activations": spec.trains and spec.model.enable_activation_offload,
        "trainer.deterministic is on, and the compiler picks kernels by timing them": device.deterministic,
    }
    return next((reason for reason, applies in obstacles.items() if applies), "")


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` to replace a layer's."""
    fused = torch.compile(forward, dynamic=True)

    def run(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden_states.shape[1] == 1:  # An idle rank's pad token would take graphs of its own.
            return forward(hidden_states, *args, **kwargs)
        # With duck shapes, a first pass with as many tokens as the model is wide would tie the two together.
        with torch._dynamo.config.patch(_SETTINGS), cast(Any, shape_config).patch(use_duck_shape=False):
            return fused(hidden_states, *args, **kwargs)

    return run
