"""The `distillation` section."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.schema.models import (
    FrozenShardingConfig,
    KLEstimator,
    Layout,
    LogProbPassConfig,
    ModelConfig,
    ParallelConfig,
)
from configs.schema.rollout import RolloutConfig
from configs.schema.setting import setting


@dataclass(frozen=True)
class DistillationLossConfig:
    loss_mode: KLEstimator | Literal["forward_kl_topk"] = setting(
        "k3", "An estimator of the KL to the teacher from the sampled token, or the forward KL over the teacher's top k"
    )
    topk: int = setting(32, "That k", at_least=1, at_most=1024)
    use_task_rewards: bool = setting(True, "Add the policy loss; false: distil alone, which needs no reward")
    distillation_loss_coef: float = setting(1.0, "The weight of distillation beside the policy loss", at_least=0)
    loss_max_clamp: float | None = setting(None, "Bound on the size of a token's loss", above=0)
    log_prob_min_clamp: float | None = setting(None, "forward_kl_topk: floor under both models' log-probs", below=0)
    use_policy_gradient: bool = setting(False, "Take minus a token's loss as its advantage; false: backpropagate it")
    policy_loss_mode: Literal["vanilla", "cispo", "gpg", "dppo_tv", "dppo_kl"] = setting(
        "vanilla", "The policy loss that takes those advantages"
    )
    clip_ratio: float = setting(0.2, "Both of its clip ranges at once", at_least=0)
    clip_ratio_low: float = setting(0.2, "Its ratio is clipped below at 1 - this", at_least=0)
    clip_ratio_high: float = setting(0.2, "Its ratio is clipped above at 1 + this", at_least=0)

    @property
    def top_k(self) -> int:
        """0 if the loss reads only the sampled token."""
        return self.topk if self.loss_mode == "forward_kl_topk" else 0


@dataclass(frozen=True)
class TeacherConfig(ParallelConfig, LogProbPassConfig):
    model_path: str | None = setting(None, "Hugging Face model id or folder, with the student's vocabulary")
    key: str | None = setting(None, "Among several teachers, it takes the rows whose teacher_key column has this value")
    temperature: float | None = setting(None, "Of its log-probs; null: the student's. A server has only 1", above=0)
    num_replicas: int = setting(0, "Its part of the teachers' pool, in replicas; 0: the whole pool", at_least=0)
    trust_remote_code: bool = setting(False, "Run code that comes with the model or its tokenizer")
    override_config: Mapping[str, Any] = setting({}, "Values that replace those of the model's config.json")
    use_images: bool | None = setting(None, "Run its vision tower; null: if it has one, and the run has images")
    fsdp_config: FrozenShardingConfig = field(default_factory=FrozenShardingConfig)
    inference: RolloutConfig = field(default_factory=RolloutConfig)

    @property
    def is_served(self) -> bool:
        return self.inference.name != "embedded"

    @property
    def layout(self) -> Layout:
        return self.layout_with(self.fsdp_config)

    @property
    def devices_per_replica(self) -> int:
        layout = self.layout
        return (
            self.inference.devices_per_replica if self.is_served else layout.tensor * layout.pipeline * layout.context
        )

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(
            self.model_path or "", self.trust_remote_code, self.override_config, use_images=self.use_images
        )


@dataclass(frozen=True)
class DistillationConfig:
    enabled: bool = setting(False, "Train the actor towards a teacher, on the actor's own samples")
    nnodes: int = setting(0, "Nodes of the teachers' own pool; 0: they share the trainer's devices", at_least=0)
    n_gpus_per_node: int = setting(8, "Devices per node of that pool", at_least=0)
    teacher_key: str = setting("data_source", "The column that picks one of several teachers")
    merge_end_tokens: bool | None = setting(
        None, "Count all end tokens of student and teachers as one; null: if theirs differ"
    )
    teacher_models: Mapping[str, TeacherConfig] = setting({}, "Teachers by name; verl calls a lone one teacher_model")
    distillation_loss: DistillationLossConfig = DistillationLossConfig()

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """By the section of each. verl's own YAML has an empty entry."""
        entries = self.teacher_models.items() if self.enabled else ()
        return {f"distillation.teacher_models.{name}": each for name, each in entries if each != TeacherConfig()}
