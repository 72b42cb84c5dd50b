"""Decides whether a run goes on after a fault of its machinery, and with what."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from configs.errors import LockstepError
from workers.cluster.faults import NodeLost, WorkerLost
from workers.roles.handles import PassTooLarge

logger = logging.getLogger("lockstep")


@dataclass
class Restarts:
    limit: int
    count: int = 0  # Those for memory are not among them: halving ends by itself.
    token_caps: dict[str, int] = field(default_factory=dict)  # By role.
    spends_spare_memory: bool = False  # By the plan's choice, to save traffic or recomputation.
    has_run_out_of_memory: bool = False  # With that choice.
    lost_nodes: Sequence[str] = ()  # The addresses of the latest.

    def allow(self, fault: WorkerLost) -> None:
        """Raises if the run has to end."""
        if isinstance(fault, PassTooLarge) and self.spends_spare_memory and not self.has_run_out_of_memory:
            self.has_run_out_of_memory = True
            role = fault.role
            logger.warning(
                f"{fault}\nGoing on from the last checkpoint, without what the plan chose to keep in spare memory: "
                "activations, gathered weights or gradients. The update stays the same. To start so next time, set "
                f"{role.model_section}.recomputed_layers to the number of layers, and turn off keep_gathered and "
                f"reduce_once in {role.sharding_section}."
            )
            return
        if isinstance(fault, PassTooLarge) and fault.tokens > 1:
            role = fault.role
            self.token_caps[role.name] = cap = fault.tokens // 2
            logger.warning(
                f"{fault}\nGoing on from the last checkpoint with half the {role.name}'s micro-batch budget: {cap} "
                f"tokens. The update stays the same. To start with it next time, set {role.budget_key}={cap}."
            )
            return
        if isinstance(fault, PassTooLarge):
            raise LockstepError(
                f"{fault}\nThe {fault.role.name}'s micro-batches were single sequences already. Use more devices, "
                "gradient checkpointing, offloading, LoRA or shorter responses."
            )
        if self.count >= self.limit:
            raise LockstepError(f"{fault}\nThe run has used up trainer.max_restarts={self.limit}.")
        self.count += 1
        if isinstance(fault, NodeLost):
            self.lost_nodes = fault.addresses
        logger.warning(
            f"{fault}\nRebuilding the workers from the last checkpoint: restart {self.count} of {self.limit}."
        )
