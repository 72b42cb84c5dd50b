"""The whole config as frozen dataclasses. After a change here, run `python -m configs.generate`."""

from dataclasses import dataclass, field

from configs.schema.algorithm import AlgorithmConfig, CorrectionConfig, FilterGroupsConfig, KLControlConfig
from configs.schema.data import DataConfig, DatasetClassConfig
from configs.schema.models import (
    ActorConfig,
    CheckpointConfig,
    CriticConfig,
    FrozenShardingConfig,
    Layout,
    ModelConfig,
    OptimizerConfig,
    PassLimits,
    PolicyLossConfig,
    PolicyModelConfig,
    PoolConfig,
    ReferenceConfig,
    ShardingConfig,
    UpdateConfig,
)
from configs.schema.reward import (
    ComponentConfig,
    JudgeConfig,
    OverlongBufferConfig,
    RewardConfig,
    RewardFunctionConfig,
    RewardManagerConfig,
    RewardManagerKwargsConfig,
    RewardModelConfig,
    SandboxFusionConfig,
)
from configs.schema.rollout import (
    AgentConfig,
    DisaggregationConfig,
    EngineKwargsConfig,
    MultiTurnConfig,
    RolloutConfig,
    SamplingConfig,
    ServerConfig,
    WeightSyncConfig,
)
from configs.schema.setting import setting
from configs.schema.trainer import KeepBestConfig, RayConfig, TrainerConfig
from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT


@dataclass(frozen=True)
class ActorRolloutRefConfig:
    nccl_timeout: int = setting(600, "Seconds that a device waits for the others, on gloo too", at_least=1)
    model: PolicyModelConfig = field(default_factory=PolicyModelConfig)
    actor: ActorConfig = field(default_factory=ActorConfig)
    ref: ReferenceConfig = field(default_factory=ReferenceConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = field(default_factory=ActorRolloutRefConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    ray_kwargs: RayConfig = field(default_factory=RayConfig)

    @property
    def layouts(self) -> dict[str, Layout]:
        """By section, whether or not the run has that role."""
        roles = self.actor_rollout_ref
        return {ACTOR: roles.actor.layout, REFERENCE: roles.ref.layout, CRITIC: self.critic.layout}

    @property
    def uses_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae" if self.critic.enable is None else self.critic.enable

    @property
    def uses_reference(self) -> bool:
        return self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward

    @property
    def reference_is_actor(self) -> bool:
        """With its adapter off."""
        roles = self.actor_rollout_ref
        return self.uses_reference and roles.model.uses_lora and not roles.ref.enable_resource_pool


# Keys whose default is taken from other keys. Setting one to null also gives that default.
DERIVED_DEFAULTS: dict[str, str] = {
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
    **{
        follower: f"${{{leader}}}"
        for follower, leader in [
            ("data.seed", "trainer.seed"),
            (f"{MODEL}.tokenizer_path", f"{MODEL}.path"),
            (f"{ACTOR}.data_loader_seed", "trainer.seed"),
            (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio"),
            (f"{ACTOR}.clip_ratio_high", f"{ACTOR}.clip_ratio"),
            (f"{ACTOR}.loss_scale_factor", f"{ROLLOUT}.response_length"),
            *[
                (f"{REFERENCE}.{name}_model_parallel_size", f"{ACTOR}.{name}_model_parallel_size")
                for name in ("tensor", "pipeline")
            ],
            (f"{ROLLOUT}.seed", "trainer.seed"),
            ("reward.reward_kwargs.max_resp_len", f"{ROLLOUT}.response_length"),
            (f"{ROLLOUT}.prompt_length", "data.max_prompt_length"),
            (f"{ROLLOUT}.response_length", "data.max_response_length"),
            *[(f"{role}.checkpoint.load_contents", f"{role}.checkpoint.save_contents") for role in (ACTOR, "critic")],
            *[
                (f"{section}.log_prob_{name}", f"{ACTOR}.{actor_name}")
                for section in (REFERENCE, ROLLOUT)
                for name, actor_name in [
                    ("use_dynamic_bsz", "use_dynamic_bsz"),
                    ("max_token_len_per_gpu", "ppo_max_token_len_per_gpu"),
                    ("micro_batch_size_per_gpu", "ppo_micro_batch_size_per_gpu"),
                ]
            ],
            *[(f"critic.model.{name}", f"{MODEL}.{name}") for name in ("path", "trust_remote_code")],
            *[
                (f"critic.{name}", f"{ACTOR}.{name}")
                for name in (
                    "ppo_mini_batch_size",
                    "ppo_epochs",
                    "shuffle",
                    "data_loader_seed",
                    "use_dynamic_bsz",
                    "ppo_micro_batch_size_per_gpu",
                    "loss_agg_mode",
                    "loss_scale_factor",
                )
            ],
        ]
    },
}

__all__ = [
    "DERIVED_DEFAULTS",
    "ActorConfig",
    "ActorRolloutRefConfig",
    "AgentConfig",
    "AlgorithmConfig",
    "CheckpointConfig",
    "ComponentConfig",
    "Config",
    "CorrectionConfig",
    "CriticConfig",
    "DataConfig",
    "DatasetClassConfig",
    "DisaggregationConfig",
    "EngineKwargsConfig",
    "FilterGroupsConfig",
    "FrozenShardingConfig",
    "JudgeConfig",
    "KLControlConfig",
    "KeepBestConfig",
    "Layout",
    "ModelConfig",
    "MultiTurnConfig",
    "OptimizerConfig",
    "OverlongBufferConfig",
    "PassLimits",
    "PolicyLossConfig",
    "PolicyModelConfig",
    "PoolConfig",
    "RayConfig",
    "ReferenceConfig",
    "RewardConfig",
    "RewardFunctionConfig",
    "RewardManagerConfig",
    "RewardManagerKwargsConfig",
    "RewardModelConfig",
    "RolloutConfig",
    "SamplingConfig",
    "SandboxFusionConfig",
    "ServerConfig",
    "ShardingConfig",
    "TrainerConfig",
    "UpdateConfig",
    "WeightSyncConfig",
]
