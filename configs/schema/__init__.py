"""The whole config as frozen dataclasses. After a change here, run `python -m configs.generate`."""

from dataclasses import dataclass, field

from configs.schema.algorithm import AlgorithmConfig, CorrectionConfig, FilterGroupsConfig, KLControlConfig
from configs.schema.curriculum import CurriculumConfig
from configs.schema.data import DataConfig, DatasetClassConfig
from configs.schema.distillation import DistillationConfig, DistillationLossConfig, TeacherConfig
from configs.schema.models import (
    ActorConfig,
    CheckpointConfig,
    CriticConfig,
    FrozenShardingConfig,
    Layout,
    ModelConfig,
    MtpConfig,
    OptimizerConfig,
    PassLimits,
    PolicyLossConfig,
    PolicyModelConfig,
    PoolConfig,
    ReferenceConfig,
    RouterReplayConfig,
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
    EnvironmentConfig,
    LongTailConfig,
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
    distillation: DistillationConfig = field(default_factory=DistillationConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    ray_kwargs: RayConfig = field(default_factory=RayConfig)

    @property
    def uses_rewards(self) -> bool:
        """Whether the actor has a policy loss, and so advantages."""
        if self.distillation.enabled:
            return self.distillation.distillation_loss.use_task_rewards
        return not self.trainer.supervised

    @property
    def uses_critic(self) -> bool:
        if not self.uses_rewards:
            return False
        if self.critic.enable is None:
            return self.algorithm.adv_estimator == "gae"
        return self.critic.enable

    @property
    def drops_prompts(self) -> bool:
        """Whether a step may use up more prompts than it trains on."""
        long_tail = self.actor_rollout_ref.rollout.long_tail
        evicts = long_tail.mode == "partial" and long_tail.max_off_policy_strategy == "drop"
        return self.algorithm.filter_groups.enable or evicts

    @property
    def uses_reference(self) -> bool:
        return self.uses_rewards and (self.actor_rollout_ref.actor.use_kl_loss or self.algorithm.use_kl_in_reward)


# Each key on the left follows the one on the right.
_LEADERS = {
    "data.seed": "trainer.seed",
    f"{MODEL}.tokenizer_path": f"{MODEL}.path",
    f"{ACTOR}.data_loader_seed": "trainer.seed",
    f"{ACTOR}.clip_ratio_low": f"{ACTOR}.clip_ratio",
    f"{ACTOR}.clip_ratio_high": f"{ACTOR}.clip_ratio",
    f"{ACTOR}.loss_scale_factor": f"{ROLLOUT}.response_length",
    f"{REFERENCE}.tensor_model_parallel_size": f"{ACTOR}.tensor_model_parallel_size",
    f"{REFERENCE}.pipeline_model_parallel_size": f"{ACTOR}.pipeline_model_parallel_size",
    f"{REFERENCE}.expert_model_parallel_size": f"{ACTOR}.expert_model_parallel_size",
    f"{REFERENCE}.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{REFERENCE}.fsdp_config.use_torch_compile": f"{ACTOR}.fsdp_config.use_torch_compile",
    f"{ROLLOUT}.seed": "trainer.seed",
    "reward.reward_kwargs.max_resp_len": f"{ROLLOUT}.response_length",
    f"{ROLLOUT}.prompt_length": "data.max_prompt_length",
    f"{ROLLOUT}.response_length": "data.max_response_length",
    f"{ACTOR}.checkpoint.load_contents": f"{ACTOR}.checkpoint.save_contents",
    f"{CRITIC}.checkpoint.load_contents": f"{CRITIC}.checkpoint.save_contents",
    f"{REFERENCE}.log_prob_use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    f"{REFERENCE}.log_prob_max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{REFERENCE}.log_prob_micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    f"{ROLLOUT}.log_prob_use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    f"{CRITIC}.model.path": f"{MODEL}.path",
    f"{CRITIC}.model.trust_remote_code": f"{MODEL}.trust_remote_code",
    f"{CRITIC}.model.freeze_vision_tower": f"{MODEL}.freeze_vision_tower",
    f"{CRITIC}.ppo_mini_batch_size": f"{ACTOR}.ppo_mini_batch_size",
    f"{CRITIC}.ppo_epochs": f"{ACTOR}.ppo_epochs",
    f"{CRITIC}.shuffle": f"{ACTOR}.shuffle",
    f"{CRITIC}.data_loader_seed": f"{ACTOR}.data_loader_seed",
    f"{CRITIC}.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    f"{CRITIC}.ppo_micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    f"{CRITIC}.loss_agg_mode": f"{ACTOR}.loss_agg_mode",
    f"{CRITIC}.loss_scale_factor": f"{ACTOR}.loss_scale_factor",
    "distillation.distillation_loss.clip_ratio_low": "distillation.distillation_loss.clip_ratio",
    "distillation.distillation_loss.clip_ratio_high": "distillation.distillation_loss.clip_ratio",
}
# Keys whose default is taken from other keys. Setting one to null also gives that default.
DERIVED_DEFAULTS: dict[str, str] = {
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
    **{follower: f"${{{leader}}}" for follower, leader in _LEADERS.items()},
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
    "CurriculumConfig",
    "DataConfig",
    "DatasetClassConfig",
    "DisaggregationConfig",
    "DistillationConfig",
    "DistillationLossConfig",
    "EngineKwargsConfig",
    "EnvironmentConfig",
    "FilterGroupsConfig",
    "FrozenShardingConfig",
    "JudgeConfig",
    "KLControlConfig",
    "KeepBestConfig",
    "Layout",
    "LongTailConfig",
    "ModelConfig",
    "MtpConfig",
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
    "RouterReplayConfig",
    "SamplingConfig",
    "SandboxFusionConfig",
    "ServerConfig",
    "ShardingConfig",
    "TeacherConfig",
    "TrainerConfig",
    "UpdateConfig",
    "WeightSyncConfig",
]
