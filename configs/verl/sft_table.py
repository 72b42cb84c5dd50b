"""The rows that come before the table's in supervised training: verl's SFT spellings, and the keys of RL alone.

A key that begins with a slash is at the root. After a change here, run `python -m configs.generate`.
"""

from typing import Any

from configs.sections import ACTOR
from configs.verl.answers import Acts, Answer, NoEffect, NotBuilt
from configs.verl.no_effect import tunes
from configs.verl.patterns import VEOMNI_KERNELS

# They lie under the user's settings, in the place of RL's defaults.
SFT_DEFAULTS: dict[str, Any] = {
    "data.train_batch_size": 256,
    f"{ACTOR}.ppo_mini_batch_size": "${data.train_batch_size}",
    f"{ACTOR}.optim.lr": 1e-5,
    "trainer.total_epochs": 4,
    "trainer.experiment_name": "sft",
}

_OF_MEGATRON = (
    "tensor_model_parallel_size,pipeline_model_parallel_size,expert_model_parallel_size,context_parallel_size,"
    "virtual_pipeline_model_parallel_size,expert_tensor_parallel_size,sequence_parallel,grad_offload,use_mbridge,"
    "vanilla_mbridge,use_dist_checkpointing,dist_checkpointing_path,use_distributed_optimizer,use_remove_padding,"
    "override_transformer_config.*,override_ddp_config.*,override_mcore_model_config.*,use_megatron_fsdp,"
    "dynamic_context_parallel,max_seqlen_per_dp_cp_rank,pad_bshd_to_minibatch_max,dist_checkpointing_prefix,"
    "dist_ckpt_optim_fully_reshardable,distrib_optim_fully_reshardable_mem_efficient"
)
_OF_VEOMNI = (
    "init_device,enable_full_shard,ckpt_manager,load_checkpoint_path,enable_fsdp_offload,enable_reentrant,"
    "force_use_huggingface,activation_gpu_limit,basic_modules"
)
_OF_TORCHTITAN = (
    "data_parallel_size,data_parallel_replicate_size,data_parallel_shard_size,attn_type,spmd_backend,"
    "activation_checkpoint,max_seq_len"
)
_BY_BACKEND = {
    "megatron": f"{{{_OF_MEGATRON}}}",
    "veomni": f"{{{_OF_VEOMNI}}}",
    "torchtitan": f"{{{_OF_TORCHTITAN}}}",
    "engine": "{vpp,etp,attention_backend_override,impl_cfg.*}",
}
_OF_AUTOMODEL = (
    "distributed_strategy,dp_replicate_size,defer_fsdp_grad_sync,activation_checkpointing,enable_compile,"
    "backend_config.*,moe_config.*,mp_output_dtype"
)
_OF_THE_POLICY_LOSS = (
    "clip_ratio,clip_ratio_low,clip_ratio_high,clip_ratio_c,tau_pos,tau_neg,entropy_coeff,use_kl_loss,kl_loss_coef,"
    "kl_loss_type,skip_zero_advantage,policy_loss.*,router_replay.*"
)
_FOR_TOOLS = "multi_turn.{enable,format,tool_config_path,function_tool_path}"

SFT_TABLE: list[Answer] = [
    Acts("/model.*", "model.*", note="That is under actor_rollout_ref"),
    Acts("/optim.decay_type", "actor.optim.lr_scheduler_type"),
    Acts("/optim.{lr_min,min_lr_factor}", "actor.optim.{min_lr,min_lr_ratio}"),
    Acts(
        "/optim.init_lr_ratio",
        "actor.optim.lr_warmup_init",
        convert=lambda ratio, lookup: float(ratio * lookup(f"{ACTOR}.optim.lr")),
        note="Multiplied by lr",
    ),
    NoEffect(
        "/optim.{exp_avg_dtype,exp_avg_sq_dtype,master_weights,master_weight_dtype,store_param_remainders}",
        "master weights and the optimizer's state are fp32",
    ),
    NoEffect("/optim.optimizer", "the optimizer is torch's fused AdamW", only=("FusedAdam",)),
    NoEffect("/optim.optimizer_impl", "the optimizer is torch's fused AdamW", like=r"transformer_engine\..*"),
    Acts("/optim.*", "actor.optim.*"),
    Acts("/checkpoint.* trainer.checkpoint.*", "actor.checkpoint.*"),
    Acts("/engine.{tp,tp_size,tensor_parallel_size}", "actor.tensor_model_parallel_size"),
    Acts("/engine.{pp,pp_size,pipeline_parallel_size}", "actor.pipeline_model_parallel_size"),
    Acts(
        "/engine.{cp,cp_size,ulysses_parallel_size,override_transformer_config.context_parallel_size}",
        "actor.ulysses_sequence_parallel_size",
    ),
    Acts("/engine.{ep,ep_size,expert_parallel_size}", "actor.expert_model_parallel_size"),
    Acts("/engine.mp_{param,reduce}_dtype", "actor.fsdp_config.mixed_precision.{param,reduce}_dtype"),
    NotBuilt("/engine.enable_fp8", "compute is bf16 or fp32", off=(False,)),
    NotBuilt("/engine.backend_config.fake_{balanced_gate,gate_noise}", "routers choose the experts", off=(False, 0)),
    NotBuilt("/engine.router_replay.mode", "there is no earlier pass whose routes to replay", off=("disabled",)),
    NoEffect("/engine.router_replay.{record,replay}_file", "there is no earlier pass whose routes to replay"),
    NoEffect(f"/engine.{{{_OF_AUTOMODEL}}}", tunes("Automodel")),
    NoEffect(f"/engine.{{{VEOMNI_KERNELS}}}_implementation", tunes("VeOmni or Automodel")),
    *(Acts(f"/engine.{names}", f"actor.{backend}.{names}") for backend, names in _BY_BACKEND.items()),
    Acts("/engine.*", "actor.fsdp_config.*"),
    Acts(
        "data.{micro_batch_size_per_gpu,max_token_len_per_gpu,use_dynamic_bsz}",
        "actor.{ppo_micro_batch_size_per_gpu,ppo_max_token_len_per_gpu,use_dynamic_bsz}",
    ),
    NoEffect("data.enable_thinking_default", "that is the default", only=("none",)),
    Acts("data.enable_thinking_default", "data.apply_chat_template_kwargs.enable_thinking"),
    Acts("trainer.max_ckpt_to_keep", "trainer.max_actor_ckpt_to_keep"),
    NoEffect("trainer.save_freq", "the last step is saved all the same, as in verl's SFT trainer", only=(-1,)),
    NoEffect("data.{pad_mode,balance_dp_token}", "dialogues are packed, and balanced over the devices"),
    NoEffect("data.ignore_input_ids_mismatch", "a dialogue always has the tokens that a rollout of it would have"),
    NoEffect("data.num_workers", "the dialogues are tokenized once, at the start"),
    NoEffect("/profiler.* trainer.profile_interval", "verl's profilers are not built. See trainer.profile_steps"),
    NotBuilt(
        "distillation.enabled", "a teacher reads the actor's own samples. Use trainer.main_ppo_sync", off=(False,)
    ),
    NotBuilt("data.custom_cls.{path,name}", "supervised training reads files. Write that class's dialogues to one"),
    NoEffect(
        f"algorithm.* reward.* critic.* distillation.* ref.* rollout.* actor.{{{_OF_THE_POLICY_LOSS}}} "
        "model.mtp.enable_rollout trainer.{critic_warmup,max_critic_ckpt_to_keep,solved_above,log_val_generations} "
        "data.{ground_truth_key,ground_truth_template,val_batch_size}",
        "supervised training generates and scores nothing. Of rollout, it reads the tools and the limits",
        unless=f"rollout.{_FOR_TOOLS} rollout.agent.{{default_agent_loop,agent_loop_config_path}} "
        "rollout.{environment.*,limit_images,prompt_length,response_length}",
    ),
]
