"""Cuts a network into pipeline stages, by the model's own plan from `transformers`.

Each stage still runs the model's own forward. The modules of other stages are emptied: those before it hand in the
hidden states that were received, and the first one after it takes those to send.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from configs.errors import LockstepError
from workers.model.attention import backbone_of
from workers.model.networks import Network, ValueNetwork


def modules_by_stage(network: Network, stages: int) -> list[list[nn.Module]]:
    """The middle stages get the spare layers, since the two ends also hold the embeddings and the head."""
    backbone = backbone_of(network.model)
    names = list(backbone.config.get_text_config().base_model_pp_plan or ())
    before, after = (
        [getattr(backbone, name) for name in own]
        for own in (names[: names.index("layers")], names[names.index("layers") + 1 :])
    )
    layers = list(backbone.get_submodule("layers").children())
    counts = np.roll([len(part) for part in np.array_split(range(len(layers)), stages)], int(stages > 2))
    own = [layers[end - count : end] for count, end in zip(counts, np.cumsum(counts), strict=True)]
    head = network.score if isinstance(network, ValueNetwork) else network.model.get_output_embeddings()
    own[0], own[-1] = before + own[0], [*own[-1], *after, head]
    planned = {id(parameter) for modules in own for module in modules for parameter in module.parameters()}
    for name, parameter in network.named_parameters():
        if id(parameter) not in planned:
            raise LockstepError(
                f"The model's pipeline plan has no stage for {name}. Set pipeline_model_parallel_size=1."
            )
    return own


def keep_stage(network: Network, own: list[list[nn.Module]], stage: int) -> None:
    boundary = network.boundary
    earlier = [module for modules in own[:stage] for module in modules]
    later = [module for modules in own[stage + 1 :] for module in modules]

    def received(*args: Any, **kwargs: Any) -> Tensor:
        assert boundary.received is not None
        return boundary.received

    def take(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        boundary.produced = hidden_states
        return hidden_states.detach()

    for module in earlier:
        # The model may scale its embeddings in place. The stage's first layer gets what the layer before it returns.
        _empty(module, (lambda *_, **__: received().detach().clone()) if module is earlier[0] else received)
    for module in later:
        _empty(module, take if module is later[0] else lambda hidden_states, *_, **__: hidden_states)
    boundary.is_last = not later


def _empty(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    for members in (module._modules, module._parameters, module._buffers):
        members.clear()
    module.forward = forward
