"""Starts Ray for a run. It imports no torch, so that the devices can start while the driver imports that."""

import contextlib
import sys
from collections.abc import Iterator

from configs.errors import LockstepError
from configs.schema import Config
from configs.user_text import printable
from trainer.run.import_guard import WORKER_HOOK
from trainer.run.stopping import Stop
from workers.cluster.actors import actors_of_a_run
from workers.cluster.lodging import Lodging
from workers.cluster.runtime import editing_worker_output, is_private, is_the_callers, worker_variables

_DEVICES_IMPORT = ("workers.roles.roster",)


def start_ray(config: Config, stop: Stop, lodging: Lodging, stack: contextlib.ExitStack) -> None:
    """The actors that are started from here on end with the stack."""
    ray_init = config.ray_kwargs.ray_init
    # Half a start would leave processes behind. A cluster may take long to answer, and starts none here.
    with stop.held_back() if is_private(ray_init) else contextlib.nullcontext():
        stack.enter_context(lodging.runtime(ray_init))
    variables = worker_variables(ray_init) if is_the_callers() else {}  # A Ray of our own was started with them.
    stack.enter_context(actors_of_a_run(WORKER_HOOK, variables))


@contextlib.contextmanager
def head_start(config: Config, stop: Stop) -> Iterator[Lodging]:
    """A lodging whose devices import torch and transformers while the driver does, and then reads its inputs.

    Only on a private Ray: a cluster's devices are not claimed for a run that may yet be refused.
    """
    lodging = Lodging()
    policy = config.actor_rollout_ref
    is_alone = is_private(config.ray_kwargs.ray_init) and not policy.model.prepare  # That would be a run of its own.
    with contextlib.ExitStack() as stack:
        if is_alone and "transformers.modeling_utils" not in sys.modules:
            # The run meets the same error again, after those of its inputs.
            with contextlib.suppress(LockstepError), editing_worker_output(printable):
                start_ray(config, stop, lodging, stack)
                lodging.reserve(config.trainer, policy.nccl_timeout, _DEVICES_IMPORT)
        yield lodging
