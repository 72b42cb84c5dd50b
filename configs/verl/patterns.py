"""Patterns that several rows of the table share. Those for the three roles list them in one order."""

ROLES = "{actor,ref,critic}"
TRAINED = "{actor,critic}"
MODELS = "{model,critic.model}"
FSDP = "{actor.fsdp_config,ref.fsdp_config,critic.fsdp}"
TRAINED_FSDP = "{actor.fsdp_config,critic.fsdp}"
TURBO = f"{FSDP}.turbo_config.distributed"
BACKENDS = "{megatron,veomni,torchtitan,engine}"
COMPUTE_DTYPES = f"{FSDP}.{{dtype,mixed_precision.param_dtype}} {TURBO}.fsdp_plan.param_dtype {ROLES}.{BACKENDS}.dtype"
ENGINES = (
    "{rollout,reward.reward_model.rollout,reward.components.NAME.reward_model.rollout,"
    "distillation.teacher_models.NAME.inference}"
)
VEOMNI_KERNELS = (
    "attn,moe,cross_entropy_loss,rms_norm,swiglu_mlp,rotary_pos_emb,rms_norm_gated,causal_conv1d,"
    "chunk_gated_delta_rule,load_balancing_loss,dsa_indexer,dsa_attention,mhc"
)
