"""The sections of the three roles: actor, reference and critic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from configs.schema.setting import FunctionPath, setting

AggregationMode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
KLEstimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]
LossMode = Literal["vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg", "dppo_tv", "dppo_kl"]
ReplayMode = Literal["disabled", "R2", "R3"]
CheckpointContent = Literal["model", "optimizer", "extra", "hf_model"]


@dataclass(frozen=True)
class PassLimits:
    """What one device takes in one forward pass. None means no limit."""

    tokens: int | None
    sequences: int | None


class Layout(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    fsdp_size: int = -1
    expert: int = 1
    context: int = 1


@dataclass(frozen=True)
class PoolConfig:
    enable_resource_pool: bool = setting(False, "Devices of its own; false: it shares the trainer's")
    n_gpus_per_node: int = setting(1, "Devices per node of its own pool", at_least=0)
    nnodes: int = setting(1, "Nodes of its own pool", at_least=0)


@dataclass(frozen=True)
class ParallelConfig:
    tensor_model_parallel_size: int = setting(1, "Devices that share each layer", at_least=1)
    pipeline_model_parallel_size: int = setting(
        1, "Stages. The data-parallel size is the pool's over TP x PP x CP", at_least=1
    )
    ulysses_sequence_parallel_size: int = setting(
        1, "CP: devices that divide a micro-batch's tokens. Its token budget multiplies by this", at_least=1
    )
    expert_model_parallel_size: int = setting(1, "Devices of a stage that divide each layer's experts", at_least=1)

    def layout_with(self, sharding: "FrozenShardingConfig") -> Layout:
        return Layout(
            tensor=self.tensor_model_parallel_size,
            pipeline=self.pipeline_model_parallel_size,
            fsdp_size=sharding.fsdp_size,
            expert=self.expert_model_parallel_size,
            context=self.ulysses_sequence_parallel_size,
        )


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting("", "Hugging Face model id or folder")
    trust_remote_code: bool = setting(False, "Run code that comes with the model or its tokenizer")
    override_config: Mapping[str, Any] = setting({}, "Values that replace those of the model's config.json")
    enable_gradient_checkpointing: bool = setting(True, "Recompute layers in the backward pass, to save memory")
    recomputed_layers: int | None = setting(None, "How many, on each stage; null: as few as memory allows", at_least=0)
    enable_activation_offload: bool = setting(False, "Keep what layers save for the backward pass in host memory")
    use_remove_padding: bool = setting(True, "Pack sequences in a prefix tree; false runs them in padded batches")
    share_prefixes: bool = setting(True, "false packs every row whole, to measure what sharing saves")
    lora_rank: int = setting(0, "If positive, only a LoRA adapter of this rank trains", at_least=0)
    lora_alpha: float = setting(16.0, "The adapter's output is scaled by this over the rank", above=0)
    target_modules: str | tuple[str, ...] = setting("all-linear", "Names of linear layers, or a regular expression")
    exclude_modules: str | tuple[str, ...] | None = setting(None, "Likewise, for those to leave out")
    lora_init: Literal["kaiming", "xavier"] = setting("kaiming", "How the adapter's first matrix is drawn")
    lora_adapter_path: str | None = setting(None, "A peft adapter to go on training, with its own rank and layers")
    freeze_moe_router: bool = setting(False, "Keep the weights of the experts' routers as they are")
    use_images: bool | None = setting(None, "Run its vision tower; null: if a row has an image, or it always has one")
    freeze_vision_tower: bool = setting(False, "Keep the weights of that tower and of its projector as they are")

    @property
    def location(self) -> str:
        """`path`, in a form that holds in any working folder."""
        folder = Path(self.path).expanduser()
        return str(folder.absolute()) if folder.is_dir() else self.path

    def recomputed_of(self, layers: int) -> int:
        """Of a stage's layers. All of them, until the plan has found room for some."""
        if not self.enable_gradient_checkpointing:
            return 0
        return layers if self.recomputed_layers is None else min(self.recomputed_layers, layers)

    @property
    def trains_tower(self) -> bool:
        return bool(self.use_images) and not self.freeze_vision_tower

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


@dataclass(frozen=True)
class MtpConfig:
    """Speculative decoding, under verl's names."""

    enable: bool | None = setting(None, "verl's master switch: false overrules enable_rollout")
    enable_rollout: bool = setting(False, "Generate with drafts, which the model verifies several tokens at a time")
    method: Literal["mtp", "ngram"] = setting("mtp", "Drafts come from the checkpoint's own layers, or earlier text")
    num_speculative_tokens: int = setting(1, "Tokens in a draft, except on SGLang", at_least=1, at_most=128)
    speculative_algorithm: Literal["EAGLE", "NEXTN", "NGRAM"] = setting(
        "EAGLE", "SGLang: NGRAM is method=ngram, and the other two leave it to method"
    )
    speculative_num_steps: int = setting(3, "SGLang: passes of the draft layers for one draft", at_least=1)
    speculative_eagle_topk: int = setting(1, "SGLang: branches that each of those passes keeps", at_least=1)
    speculative_num_draft_tokens: int = setting(
        4, "SGLang: tokens verified at once, which are the last sampled one and a draft", at_least=2
    )

    @property
    def is_on(self) -> bool:
        return self.enable_rollout and self.enable is not False

    def uses_draft_layers(self, engine: str) -> bool:
        uses_ngrams = self.method == "ngram" or (engine == "sglang" and self.speculative_algorithm == "NGRAM")
        return self.is_on and not uses_ngrams


@dataclass(frozen=True)
class PolicyModelConfig(ModelConfig):
    tokenizer_path: str = setting("", "Hugging Face id or folder of the tokenizer")
    prepare: str | None = setting(None, "A supervised recipe to run first, if path is its folder and has no export")
    custom_chat_template: str | None = setting(None, "Jinja text that replaces the tokenizer's template")
    mtp: MtpConfig = MtpConfig()


@dataclass(frozen=True)
class OptimizerConfig:
    lr: float = setting(1e-6, "AdamW's learning rate", at_least=0)
    betas: tuple[float, float] = setting((0.9, 0.999), "AdamW's decay rates", at_least=0, below=1)
    weight_decay: float = setting(0.01, "Applied to every parameter", at_least=0)
    clip_grad: float = setting(1.0, "Limit on the global gradient norm", above=0)
    lr_scheduler_type: Literal["constant", "cosine", "linear"] = setting("constant", "The rate after the warm-up")
    lr_warmup_steps: int = setting(-1, "Training steps of linear warm-up; if not positive, the ratio decides")
    lr_warmup_steps_ratio: float = setting(0.0, "Warm-up as a share of all steps", at_least=0, at_most=1)
    lr_warmup_init: float = setting(0.0, "The rate that the warm-up starts from", at_least=0)
    lr_decay_steps: int | None = setting(None, "The step at which the decay ends; null: the last", at_least=1)
    min_lr_ratio: float = setting(0.0, "The decay's floor, as a share of lr", at_least=0, at_most=1)
    num_cycles: float = setting(0.5, "Periods of the cosine over the run", above=0)


@dataclass(frozen=True)
class CheckpointConfig:
    save_contents: tuple[CheckpointContent, ...] = setting(
        ("model", "optimizer", "extra"), "extra is the schedule's position; add hf_model for Hugging Face weights"
    )
    load_contents: tuple[CheckpointContent, ...] = setting(("model", "optimizer", "extra"), "What a resume restores")


@dataclass(frozen=True)
class FrozenShardingConfig:
    param_offload: bool = setting(False, "Park the weights in host memory between phases")
    fsdp_size: int = setting(-1, "DP and CP ranks that share one copy of the weights; -1 or 0: all", at_least=-1)
    keep_gathered: bool | None = setting(None, "Gather the weights once for all micro-batches; null: if they fit")
    use_torch_compile: bool = setting(True, "On GPUs, compile the layers of the models and layouts that allow it")

    @property
    def offloads(self) -> bool:
        return self.param_offload


@dataclass(frozen=True)
class ShardingConfig(FrozenShardingConfig):
    optimizer_offload: bool = setting(False, "Park the optimizer's state in host memory between phases")
    optimizer_streaming: bool = setting(False, "Keep that state on the host throughout, and step it part by part")
    reduce_once: bool | None = setting(None, "Reduce the gradients once for all micro-batches; null: if they fit")
    reduce_dtype: Literal["fp32", "bf16"] = setting("fp32", "Gradients add up in this. bf16 halves their traffic")

    @property
    def offloads(self) -> bool:
        return self.param_offload or self.optimizer_offload or self.optimizer_streaming


@dataclass(frozen=True)
class UpdateConfig(ParallelConfig):
    """What the actor's and the critic's updates have in common."""

    ppo_mini_batch_size: int = setting(256, "Prompts per optimizer step; the last may have fewer", at_least=1)
    ppo_epochs: int = setting(1, "Passes over each step's batch", at_least=1)
    shuffle: bool = setting(False, "Shuffle the prompts before each pass cuts its mini-batches")
    data_loader_seed: int = setting(42, "Seed of that shuffle", at_least=0)
    use_dynamic_bsz: bool = setting(True, "Cut micro-batches by the token budget")
    ppo_max_token_len_per_gpu: int = setting(16384, "The token budget; a shared token counts once", at_least=1)
    ppo_micro_batch_size_per_gpu: int | None = setting(None, "Limit on the sequences in a micro-batch", at_least=1)
    loss_agg_mode: AggregationMode = setting("token-mean", "How token losses add up over a mini-batch")
    loss_scale_factor: int = setting(512, "Divisor of seq-mean-token-sum-norm", at_least=1)
    moe_aux_loss_coeff: float = setting(0.0, "Weight of each router's balance loss, as in Megatron", at_least=0)
    moe_z_loss_coeff: float = setting(0.0, "Weight of each router's z-loss", at_least=0)
    optim: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def pass_limits(self) -> PassLimits:
        tokens = self.ppo_max_token_len_per_gpu if self.use_dynamic_bsz else None
        return PassLimits(tokens, self.ppo_micro_batch_size_per_gpu)


@dataclass(frozen=True)
class LogProbPassConfig:
    """Micro-batching of a forward pass that only computes log-probs."""

    log_prob_use_dynamic_bsz: bool = setting(True, "Cut the log-prob pass by the token budget")
    log_prob_max_token_len_per_gpu: int = setting(16384, "Its token budget", at_least=1)
    log_prob_micro_batch_size_per_gpu: int | None = setting(None, "Its limit on sequences", at_least=1)

    @property
    def pass_limits(self) -> PassLimits:
        tokens = self.log_prob_max_token_len_per_gpu if self.log_prob_use_dynamic_bsz else None
        return PassLimits(tokens, self.log_prob_micro_batch_size_per_gpu)


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: LossMode | FunctionPath = setting("vanilla", "vanilla is PPO's clipped loss; or file.py:function")


@dataclass(frozen=True)
class RouterReplayConfig:
    mode: ReplayMode = setting(
        "disabled", "Each token goes to the experts that it went to before the step (R2), or in the engine (R3)"
    )


@dataclass(frozen=True)
class ActorConfig(UpdateConfig):
    clip_ratio: float = setting(0.2, "Both clip ranges at once", at_least=0)
    clip_ratio_low: float = setting(0.2, "The ratio is clipped below at 1 - this", at_least=0)
    clip_ratio_high: float = setting(0.2, "The ratio is clipped above at 1 + this", at_least=0)
    clip_ratio_c: float = setting(3.0, "Dual clip: bound on the ratio where the advantage is negative", above=1)
    tau_pos: float = setting(1.0, "sapo: the gate's temperature where the advantage is positive", above=0)
    tau_neg: float = setting(1.05, "sapo: likewise, elsewhere", above=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus")
    use_kl_loss: bool = setting(False, "Add the KL to the reference to the loss")
    kl_loss_coef: float = setting(0.001, "Its weight", at_least=0)
    kl_loss_type: KLEstimator = setting("low_var_kl", "Its estimator; a + takes the gradient of k2")
    skip_zero_advantage: bool = setting(True, "Run no pass for rows that cannot add to the gradient")
    extra_terms: tuple[FunctionPath, ...] = setting((), "LossTerm classes to add to the loss, as file.py:Class")
    loss_kwargs: Mapping[str, Any] = setting({}, "Values for the parameters of your own loss and extra_terms")
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    fsdp_config: ShardingConfig = ShardingConfig()

    @property
    def layout(self) -> Layout:
        return self.layout_with(self.fsdp_config)

    @property
    def users_losses(self) -> list[str]:
        """The places of the user's own loss and terms."""
        return [name for name in (self.policy_loss.loss_mode, *self.extra_terms) if ":" in name]


@dataclass(frozen=True)
class ReferenceConfig(PoolConfig, ParallelConfig, LogProbPassConfig):
    fsdp_config: FrozenShardingConfig = FrozenShardingConfig()

    @property
    def layout(self) -> Layout:
        return self.layout_with(self.fsdp_config)


@dataclass(frozen=True)
class CriticConfig(PoolConfig, UpdateConfig):
    ppo_max_token_len_per_gpu: int = setting(32768, "The token budget; a shared token counts once", at_least=1)
    optim: OptimizerConfig = OptimizerConfig(lr=1e-5)
    enable: bool | None = setting(None, "null: on exactly when algorithm.adv_estimator is gae")
    cliprange_value: float = setting(0.5, "How far a value may move from the one before the update", at_least=0)
    model: ModelConfig = field(default_factory=ModelConfig)
    fsdp: ShardingConfig = ShardingConfig()

    @property
    def layout(self) -> Layout:
        return self.layout_with(self.fsdp)
