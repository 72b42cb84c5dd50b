"""Records the experts that a decoder's tokens go to."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from workers.model.experts.routing import Routers, Routing
from workers.model.family import family_of
from workers.tokens.arrays import Ints


class RouteRecorder:
    """A decoder leaves here what its latest calls chose."""

    def __init__(self, model: PreTrainedModel) -> None:
        sizes = family_of(model.config).expert_sizes
        assert sizes, "only a mixture of experts has routes"
        self._routers = Routers(model, sizes)
        self.of_prompts: list[Ints] = []  # For each prompt of `start`, on the host.
        self.of_step: Tensor | None = None  # For each response of `advance`, on the device.

    def run(self, forward: Callable[[], Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The result of a pass over these tokens, and their routes, in the tokens' shape."""
        routing = Routing()
        with self._routers.during(routing):
            result = forward()
        return result, self._routers.routes_of(routing, tokens.numel(), tokens.device).unflatten(0, tokens.shape)

    def on_host(self, routes: Tensor) -> Ints:
        return routes.cpu().numpy().astype(self._routers.sizes.route_dtype)
