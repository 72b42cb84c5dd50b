"""Where the processes that run users' code go, and what they take along."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from configs.user_code import UserCode
from workers.cluster.actors import start_actor
from workers.cluster.processes.descendants import end_descendants_with_this_process, let_forks_be_terminated
from workers.cluster.runtime import scratch_folder


@dataclass(frozen=True)
class Sites:
    nodes: Sequence[str] = ()  # The run's own. They take turns.
    code: UserCode = field(default_factory=UserCode.given)

    def start(self, actor_class: type, index: int, **options: Any) -> Any:
        """Such a process claims no CPU: a pool may hold them all."""
        if self.nodes:
            node = self.nodes[index % len(self.nodes)]
            # Not soft: Ray would then put an actor without resources on a random node.
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        return start_actor(actor_class, num_cpus=0, **options)

    def settle_in(self) -> None:
        """In that process, before it imports users' code."""
        end_descendants_with_this_process()
        let_forks_be_terminated()
        self.code.settle_in(scratch_folder)
