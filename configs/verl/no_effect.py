"""The rows for keys that cannot change results."""

from configs.sections import MODEL
from configs.verl.answers import Answer, NoEffect
from configs.verl.patterns import BACKENDS, ENGINES, FSDP, MODELS, ROLES, TRAINED, TURBO, VEOMNI_KERNELS

_ENTROPY = "{checkpointing,from_logits_with_chunking,from_logits_with_chunking_chunk_size,from_logits_chunk_size}"
_BUDGET = "To save memory here, lower ppo_max_token_len_per_gpu"
_MEGATRON_KERNELS = (
    "account_for_embedding_in_pipeline_split,account_for_loss_in_pipeline_split,apply_rope_fusion,attention_backend,"
    "attention_softmax_in_fp32,batch_p2p_comm,bias_activation_fusion,bias_dropout_fusion,cross_entropy_fusion_impl,"
    "cross_entropy_loss_fusion,deallocate_pipeline_outputs,gradient_accumulation_fusion,masked_softmax_fusion,"
    "moe_enable_deepep,moe_grouped_gemm,moe_permute_fusion,moe_router_dtype,moe_router_fusion,"
    "moe_shared_expert_overlap,moe_token_dispatcher_type,num_layers_in_first_pipeline_stage,"
    "num_layers_in_last_pipeline_stage,overlap_p2p_comm,persist_layer_norm,pipeline_model_parallel_layout,"
    "sequence_parallel,tp_comm_overlap,use_flash_attn,variable_seq_lengths,apply_dsa_kernel_fusion,use_fused_mhc"
)
_OF_A_PASS = (
    "{use_dynamic_bsz,max_token_len_per_gpu,micro_batch_size_per_gpu,infer_max_token_len_per_gpu,"
    "infer_micro_batch_size_per_gpu}"
)
_OF_AN_UPDATE = (
    "optim.*,grad_clip,ppo_epochs,ppo_mini_batch_size,ppo_micro_batch_size,ppo_micro_batch_size_per_gpu,"
    "ppo_max_token_len_per_gpu,ppo_infer_micro_batch_size_per_gpu,ppo_infer_max_token_len_per_gpu,use_dynamic_bsz,"
    "shuffle,data_loader_seed,clip_ratio,clip_ratio_low,clip_ratio_high,clip_ratio_c,tau_pos,tau_neg,loss_agg_mode,"
    "loss_scale_factor,entropy_coeff,calculate_entropy,calculate_sum_pi_squared,use_kl_loss,kl_loss_coef,kl_loss_type,"
    "use_rollout_log_probs,freeze_vision_tower"
)
_MUON = (
    "momentum,nesterov,split_qkv,scale_mode,coefficient_type,num_ns_steps,tp_mode,fp32_matmul_prec,extra_scale_factor,"
    "scalar_optimizer,match_adamw_update_rms"
)


def tunes(backend: str) -> str:
    return f"it only tunes {backend}, a backend that Lockstep does not have"


NO_EFFECT: list[Answer] = [
    NoEffect(
        f"model_engine {ROLES}.{{model_engine,strategy}} {FSDP}.strategy {ROLES}.{BACKENDS}.strategy "
        "reward_model.strategy",
        "one backend runs every layout: FSDP2, with tensor_model_parallel_size and pipeline_model_parallel_size",
    ),
    NoEffect("reward_model.ulysses_sequence_parallel_size", "a reward model runs in an engine, with that one's layout"),
    NoEffect(f"{ROLES}.megatron.sequence_parallel", "tensor-parallel ranks divide the tokens of every packed model"),
    NoEffect(
        f"{FSDP}.reshard_after_forward {ROLES}.{{torchtitan.reshard_after_forward,veomni.enable_full_shard}}",
        "the plan keeps weights gathered where they fit. See keep_gathered",
    ),
    NoEffect(
        f"{TURBO}.{{,expert_}}fully_shard_parallel_size {ROLES}.torchtitan.data_parallel_{{,replicate_,shard_}}size",
        "the devices that the other sizes leave are data-parallel, and fsdp_size says how many of them share weights",
    ),
    NoEffect(
        f"{ROLES}.megatron.{{dynamic_context_parallel,max_seqlen_per_dp_cp_rank}}",
        "every micro-batch is divided among ulysses_sequence_parallel_size devices",
    ),
    NoEffect(
        f"{ROLES}.pad_to_length {FSDP}.pad_to_length{{,_bucket}} {ROLES}.{BACKENDS}.pad_to_length{{,_bucket}} "
        f"{ROLES}.{{megatron.pad_bshd_to_minibatch_max,torchtitan.max_seq_len}}",
        "a micro-batch is as long as its packed tokens",
    ),
    NoEffect(
        f"{ROLES}.{{megatron.expert_tensor_parallel_size,torchtitan.expert_tensor_parallel_size,engine.etp}}",
        "a device computes whole experts. To save memory here, raise expert_model_parallel_size",
    ),
    NoEffect(f"{ENGINES}.moe_tensor_parallel_size", "it follows from the server's other sizes"),
    NoEffect(
        "rollout.enable_rollout_routing_replay", "the engine records routes exactly when actor.router_replay.mode is R3"
    ),
    NoEffect("rollout.moe_load_balance_metrics_interval", "every step logs the load of its updates, as actor/moe/*"),
    NoEffect(
        f"{ROLES}.megatron.override_transformer_config.moe_router_enable_expert_bias",
        "a router has the bias that the model's own code gives it",
    ),
    NoEffect(
        "ref.megatron.override_transformer_config."
        "moe_{aux_loss_coeff,z_loss_coeff,router_load_balancing_type,router_bias_update_rate}",
        "the reference has no loss",
    ),
    NoEffect(
        f"{MODELS}.tiled_mlp.* {FSDP}.turbo_config.memory.recompute{{,_plan}} "
        f"{ROLES}.{{torchtitan.activation_checkpoint,engine.impl_cfg.recompute}} "
        f"{ROLES}.veomni.{{enable_reentrant,activation_gpu_limit}} "
        f"{ROLES}.megatron.override_transformer_config.recompute_{{granularity,method,num_layers,modules}}",
        f"enable_gradient_checkpointing recomputes whole layers. {_BUDGET}, or set enable_activation_offload",
    ),
    NoEffect(
        f"{FSDP}.{{offload_policy,grad_offload}} ref.fsdp_config.optimizer_offload {ROLES}.{BACKENDS}.grad_offload "
        f"{ROLES}.{{veomni.enable_fsdp_offload,torchtitan.offload_policy}}",
        "gradients are freed after each update, and a pass has its weights on the device. "
        "To save memory here, set param_offload and optimizer_streaming",
    ),
    NoEffect(
        f"{ROLES}.entropy_{_ENTROPY} {FSDP}.entropy_{_ENTROPY} {ROLES}.{BACKENDS}.entropy_{_ENTROPY} "
        f"{FSDP}.use_fused_kernels {ROLES}.{BACKENDS}.use_fused_kernels "
        "{model,critic.model,actor,ref}.{use_fused_kernels,fused_kernel_options.*} "
        "distillation.distillation_loss.{use_chunked_topk,chunked_topk_chunk_size}",
        "the output head always runs in chunks, which saves that memory",
    ),
    NoEffect(
        f"{FSDP}.{{model_dtype,dtype,mixed_precision.*}} {ROLES}.{BACKENDS}.dtype {MODELS}.lora.dtype "
        f"{ROLES}.{{veomni,torchtitan}}.mixed_precision {TURBO}.fsdp_plan.{{param,reduce,output}}_dtype "
        f"{TRAINED}.optim.{{use_precision_aware_optimizer,main_grads_dtype,exp_avg_dtype,exp_avg_sq_dtype}}",
        "master weights and moments are fp32, and trainer.precision sets the compute. "
        "To save memory here, use more devices, optimizer_offload or LoRA",
    ),
    NoEffect(
        f"{{actor,ref}}.{{use_remove_padding,use_prefix_grouper}} "
        f"{MODELS}.{{use_liger,lora.a2a_experimental}} {MODELS}.override_config.{{,_}}attn_implementation "
        f"{FSDP}.{{forward_prefetch,use_orig_params,wrap_policy.*}} "
        f"{FSDP}.{{forward_only,use_remove_padding}} "
        f"{ROLES}.{BACKENDS}.{{forward_only,forward_prefetch,use_remove_padding}}",
        "Lockstep chooses its own kernels, packing and schedule",
    ),
    NoEffect(
        f"{ROLES}.megatron.{{virtual_pipeline_model_parallel_size,use_mbridge,vanilla_mbridge,use_distributed_optimizer,"
        "use_megatron_fsdp,dist_checkpointing_path,dist_checkpointing_prefix,dist_ckpt_optim_fully_reshardable,"
        "distrib_optim_fully_reshardable_mem_efficient} "
        f"{ROLES}.megatron.override_{{ddp,mcore_model}}_config.* {TRAINED}.checkpoint.{{strict,mbridge_config.*}} "
        f"{ROLES}.megatron.override_transformer_config.{{{_MEGATRON_KERNELS}}}",
        tunes("Megatron"),
    ),
    NoEffect(
        f"{ROLES}.engine.{{vpp,attention_backend_override,impl_cfg.use_thd,impl_cfg.optimizer}}",
        tunes("Megatron Lite"),
    ),
    NoEffect(
        f"{ROLES}.veomni.{{{VEOMNI_KERNELS}}}_implementation "
        f"{ROLES}.veomni.{{init_device,ckpt_manager,force_use_huggingface,basic_modules}}",
        tunes("VeOmni"),
    ),
    NoEffect(f"{ROLES}.torchtitan.{{attn_type,spmd_backend,use_orig_params,wrap_policy.*}}", tunes("TorchTitan")),
    NoEffect(f"{TURBO}.{{fsdp_plan,ep_plan}}.*", tunes("FSDP Turbo")),
    NoEffect(
        f"{FSDP}.{{seed,full_determinism}} {ROLES}.{BACKENDS}.{{seed,full_determinism}}",
        "see trainer.seed and trainer.deterministic",
    ),
    NoEffect(
        f"{ENGINES}.{{server.*,sglang_engine_mode,enable_sleep_mode}}",
        "Lockstep starts and calls the servers itself. See server_timeout and free_cache_engine",
    ),
    NoEffect(
        f"ref.{{{_OF_AN_UPDATE}}}", "the reference does not train. Its passes take the limits that start with log_prob_"
    ),
    NoEffect(
        "{reward.reward_model.rollout,distillation.teacher_models.NAME.inference}."
        "{over_sample_rate,log_prob_micro_batch_size,enable_rollout_routing_replay,moe_load_balance_metrics_interval}",
        "verl reads it only for the policy, if at all",
    ),
    NoEffect(f"{TRAINED}.checkpoint.save_lora_only", "a checkpoint of a LoRA run never holds the frozen weights"),
    NoEffect(
        f"{ENGINES}.{{layered_summon,multi_stage_wake_up,layer_name_map.*,checkpoint_engine.engine_kwargs.*}} "
        f"{MODELS}.lora.merge",
        "engines always get merged weights, in buckets, before their cache wakes. "
        "To save memory here, lower update_weights_bucket_megabytes",
    ),
    NoEffect(
        f"{ENGINES}.{{mode,skip_tokenizer_init,calculate_log_probs}} "
        "rollout.multi_turn.{use_inference_chat_template,tokenization_sanity_check_mode}",
        "engines always take token ids and return their log-probs, and nothing is tokenized twice",
    ),
    NoEffect("data.{image_patch_size,return_multi_modal_inputs}", "the model's own image processor sizes the images"),
    NoEffect("actor.calculate_entropy trainer.balance_batch data.return_raw_chat", "it is always done"),
    NoEffect(
        "actor.{calculate_sum_pi_squared,sum_pi_squared_checkpointing} algorithm.pf_ppo.* "
        "actor.policy_loss.{clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef,dro_beta} "
        f"{MODELS}.lora.dropout_position "
        "model.mtp.{detach_encoder,mtp_loss_scaling_factor} "
        f"critic.model.mtp.* {ENGINES}.{{mtp,engine_kwargs.trtllm}}.* {TRAINED}.optim.lr_wsd_decay_{{style,steps}} "
        f"{ROLES}.{{,megatron.,veomni.}}router_replay.{{record,replay}}_file "
        f"{TRAINED}.optim.{{use_layer_wise_distributed_optimizer,use_layer_wise_param_layout}} "
        f"{TRAINED}.optim.muon_{{{_MUON}}} actor.policy_loss.rollout_correction.* "
        f"{TRAINED}.qat.* {ENGINES}.qat.* {FSDP}.qat.* {ROLES}.megatron.qat.* "
        f"{ROLES}.megatron.override_transformer_config.dsa_indexer_use_sparse_loss "
        f"{ENGINES}.{{disaggregation.mooncake_protocol,standalone_gpu_memory_utilization}} "
        "skip.{rollout,rollout_tq,async_rollout}.{dump_dir,steps,action} "
        "trainer.v1.{sync,separate_async,sampler.sampler_kwargs}.* "
        "rollout.skip_dump_dir reward.reward_manager.module.name",
        "it tunes something that is not built",
    ),
    NoEffect(
        f"rollout.{{over_sample_rate,multi_turn.num_repeat_rollouts}} {ROLES}.rollout_n "
        f"{TRAINED}.optim.total_training_steps {ROLES}.veomni.load_checkpoint_path "
        "actor.{use_rollout_log_probs,ppo_infer_max_token_len_per_gpu,ppo_infer_micro_batch_size_per_gpu} "
        f"{FSDP}.{_OF_A_PASS} {ROLES}.{BACKENDS}.{_OF_A_PASS} "
        f"{MODELS}.{{local_path,local_hf_config_path,local_tokenizer_path,load_tokenizer,model_type,architectures}} "
        f"{MODELS}.{{hf_config,generation_config,tokenizer,processor}} distillation.distillation_loss.loss_settings "
        f"{MODELS}.lora.freeze_{{vision_model,vision_projection,language_model}} "
        "data.{return_raw_input_ids,return_full_prompt,tool_config_path,function_tool_path}",
        "verl ignores it too, or derives it",
    ),
    NoEffect(
        "reward_model.{use_reward_loop,micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,max_length,"
        "nccl_timeout,forward_max_token_len_per_gpu,launch_reward_fn_async,megatron.*} "
        "reward_model.model.{fsdp_config.*,input_tokenizer,use_shm,use_remove_padding,use_fused_kernels}",
        "a reward model runs on an engine: see reward.reward_model.rollout",
    ),
    NoEffect(
        "critic.forward_{max_token_len_per_gpu,micro_batch_size,micro_batch_size_per_gpu} "
        "critic.ppo_infer_{max_token_len,micro_batch_size}_per_gpu",
        "the critic's passes all take its ppo_ limits",
    ),
    NoEffect(
        "data.trust_remote_code critic.model.{tokenizer_path,custom_chat_template}",
        f"the tokenizer follows the key of that name under {MODEL}",
    ),
    NoEffect(
        "{reward,reward_model}.{max_concurrent,max_rpm,max_tpm}",
        "a reward function must limit its own rate. A judge has max_concurrent",
    ),
    NoEffect("data.validation_shuffle", "the order of the rows changes no validation metric"),
    NoEffect(
        f"data.{{dataloader_num_workers,filter_overlong_prompts_workers,use_shm}} {MODELS}.use_shm transfer_queue.* "
        "actor_rollout_ref.hybrid_engine critic.nccl_timeout algorithm.filter_groups.max_inflight_gen_batches "
        "trainer.{use_v1,use_legacy_worker_impl,ray_wait_register_center_timeout}",
        "it tunes a part of verl that has no counterpart",
    ),
    NoEffect(
        f"{TRAINED}.checkpoint.async_save",
        "every checkpoint is written in the background, if the host has room for a copy of the state",
    ),
    NoEffect(
        f"{TRAINED}.optim.use_checkpoint_opt_param_scheduler trainer.{{esi_redundant_time,del_local_ckpt_after_load}}",
        "a resume takes its schedule from the config and removes nothing, and SIGTERM makes a save. "
        "See also trainer.save_interval_minutes",
    ),
    NoEffect(
        f"global_profiler.* {{actor,ref,critic,reward_model}}.profiler.* {ENGINES}.{{profiler,trace,prometheus}}.* "
        "{actor,ref}.profile.* ray_kwargs.timeline_json_file",
        "verl's profilers and tracers are not built. See trainer.profile_steps and trainer.rollout_data_dir",
    ),
]
