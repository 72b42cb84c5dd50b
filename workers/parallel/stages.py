"""Cuts a network into pipeline stages, by its family's plan.

Each stage still runs the model's own forward. The modules of other stages are emptied: those before it hand in the
hidden states that were received, and the first one after it takes those to send.
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from configs.errors import LockstepError
from workers.model.networks import Network, ValueNetwork


def modules_by_stage(network: Network, stages: int) -> list[list[nn.Module]]:
    before, layers, after = network.family.pipeline_parts(network.model)
    head = network.score if isinstance(network, ValueNetwork) else cast(nn.Module, network.family.head(network.model))
    by_stage = _divide(layers, stages)
    by_stage[0] = [*before, *by_stage[0]]
    by_stage[-1] = [*by_stage[-1], *after, head]
    planned = set(nn.ModuleList(itertools.chain(*by_stage)).parameters())
    for name, parameter in network.named_parameters():
        if parameter not in planned:
            raise LockstepError(
                f"The model's pipeline plan has no stage for {name}. Set pipeline_model_parallel_size=1."
            )
    return by_stage


def _divide(layers: list[nn.Module], stages: int) -> list[list[nn.Module]]:
    """The middle stages get the spare layers first, since the two ends also hold the embeddings and the head."""
    each, spare = divmod(len(layers), stages)
    first_with_more = 1 if stages > 2 else 0
    remaining = iter(layers)
    by_stage = []
    for stage in range(stages):
        count = each + 1 if first_with_more <= stage < first_with_more + spare else each
        by_stage.append(list(itertools.islice(remaining, count)))
    return by_stage


def keep_stage(network: Network, by_stage: list[list[nn.Module]], stage: int) -> None:
    boundary = network.boundary
    earlier = list(itertools.chain(*by_stage[:stage]))
    later = list(itertools.chain(*by_stage[stage + 1 :]))

    def received(*args: Any, **kwargs: Any) -> Tensor:
        assert boundary.received is not None
        return boundary.received

    def copy_of_received(*args: Any, **kwargs: Any) -> Tensor:
        """The model may scale its embeddings in place. The stage's first layer gets what the one before it returns."""
        return received().detach().clone()

    def take(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        boundary.produced = hidden_states
        return hidden_states.detach()

    def pass_on(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states

    for module in earlier:
        _empty(module, copy_of_received if module is earlier[0] else received)
    for module in later:
        _empty(module, take if module is later[0] else pass_on)
    boundary.is_last = not later


def _empty(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    for members in (module._modules, module._parameters, module._buffers):
        members.clear()
    module.forward = forward
