"""A run whose models and engine are up, as the checks look at it."""

from dataclasses import dataclass
from typing import Self

from configs.schema import RolloutConfig
from rollout.engines.protocol import Engine
from trainer.collection.rollouts import RolloutSource
from trainer.collection.supervisor import Supervisor
from trainer.run.guarding import Guarded
from workers.roles.roster import Roles


@dataclass(frozen=True)
class LiveRun:
    trainer: Guarded
    rollout: RolloutConfig
    roles: Roles
    engine: Engine
    supervisor: Supervisor

    @classmethod
    def of(cls, trainer: Guarded, rollout: RolloutConfig) -> Self:
        assert isinstance(trainer.source, RolloutSource)
        collector = trainer.source.collector
        return cls(trainer, rollout, trainer.roles, collector.engine, collector.supervisor)
