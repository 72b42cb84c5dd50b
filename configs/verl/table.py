"""The table. The first row that covers a key answers it; a key that moves is then looked up again.

After a change here, run `python -m configs.generate`.
"""

from collections.abc import Callable
from typing import Any

from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT
from configs.verl.answers import Acts, Answer, Lookup, NoEffect, NotBuilt

_ROLES = "{actor,ref,critic}"
_TRAINED = "{actor,critic}"
_MODELS = "{model,critic.model}"
_FSDP = "{actor.fsdp_config,ref.fsdp_config,critic.fsdp}"
_TRAINED_FSDP = "{actor.fsdp_config,critic.fsdp}"
_CONTEXT_SIZES = (
    f"{_FSDP}.ulysses_sequence_parallel_size",
    f"{_FSDP}.turbo_config.distributed.ulysses_parallel_size",
    f"{_ROLES}.megatron.context_parallel_size",
    f"{_ROLES}.veomni.ulysses_parallel_size",
    f"{_ROLES}.engine.cp",
)
_COMPUTE_DTYPES = f"{_FSDP}.{{dtype,mixed_precision.param_dtype}} {_ROLES}.megatron.dtype"
_ENGINES = (
    "{rollout,reward.reward_model.rollout,reward.components.NAME.reward_model.rollout,"
    "distillation.teacher_models.NAME.inference}"
)
_ENTROPY = "{checkpointing,from_logits_with_chunking,from_logits_with_chunking_chunk_size}"
_BUDGET = "To save memory here, lower ppo_max_token_len_per_gpu"
_OTHER_LOGGERS = ("file", "mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb")
_LONG_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MEGATRON_KERNELS = (
    "account_for_embedding_in_pipeline_split,account_for_loss_in_pipeline_split,apply_rope_fusion,attention_backend,"
    "attention_softmax_in_fp32,batch_p2p_comm,bias_activation_fusion,bias_dropout_fusion,cross_entropy_fusion_impl,"
    "cross_entropy_loss_fusion,deallocate_pipeline_outputs,gradient_accumulation_fusion,masked_softmax_fusion,"
    "moe_enable_deepep,moe_grouped_gemm,moe_permute_fusion,moe_router_dtype,moe_router_fusion,"
    "moe_shared_expert_overlap,moe_token_dispatcher_type,num_layers_in_first_pipeline_stage,"
    "num_layers_in_last_pipeline_stage,overlap_p2p_comm,persist_layer_norm,pipeline_model_parallel_layout,"
    "sequence_parallel,tp_comm_overlap,use_flash_attn,variable_seq_lengths"
)
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def _per_device(role: str) -> Callable[[Any, Lookup], int]:
    def convert(total: Any, lookup: Lookup) -> int:
        devices = lookup("trainer.nnodes") * (lookup("trainer.n_gpus_per_node") or 1)
        sharing = lookup(f"{role}.tensor_model_parallel_size") * lookup(f"{role}.pipeline_model_parallel_size")
        sharing *= lookup(f"{role}.ulysses_sequence_parallel_size")
        data_parallel_size = max(devices // sharing, 1)
        return int(-(-total // data_parallel_size))  # Rounded up.

    return convert


def _layer_names(names: Any, _: Lookup) -> Any:
    if not isinstance(names, list):
        return names
    ours = []
    for name in names:
        ours += _MEGATRON_LAYERS.get(name, [name])
    return ours


def _share_of(rate: str) -> Callable[[Any, Lookup], float]:
    return lambda value, lookup: float(value / (lookup(rate) or 1))


def _megatron_lora(model: str) -> Callable[[Any], dict[str, Any]]:
    return lambda rank: {f"{model}.lora_alpha": 32, f"{model}.lora_init": "xavier"}


def _each_epoch(name: str) -> Callable[[Any], dict[str, Any]]:
    return lambda _: {f"trainer.{name}_freq": 1}


_SPELLINGS: list[Answer] = [
    Acts("custom_reward_function.*", "reward.custom_reward_function.*"),
    Acts("{sandbox_fusion,reward_model.sandbox_fusion}.*", "reward.sandbox_fusion.*"),
    Acts("reward_model.reward_manager", "reward.reward_manager.name"),
    Acts("reward_manager.*", "reward.reward_manager.*"),
    Acts("reward_model.num_workers", "reward.num_workers"),
    Acts("reward_model.reward_kwargs.*", "reward.reward_kwargs.*"),
    Acts(
        "{reward,reward_model}.overlong_buffer.*",
        "reward.reward_kwargs.overlong_buffer_cfg.*",
        also=lambda _: {"reward.reward_manager.name": "dapo"},
    ),
    Acts(
        "reward_model.reward_loop_{source,module_path,class_name}",
        "reward.reward_manager.{source,module.path,module.name}",
    ),
    Acts("reward_model.model.{path,trust_remote_code}", "reward.reward_model.{model_path,trust_remote_code}"),
    Acts(
        "reward_model.{enable,enable_resource_pool,n_gpus_per_node,nnodes,model_path,rollout.*}",
        "reward.reward_model.{enable,enable_resource_pool,n_gpus_per_node,nnodes,model_path,rollout.*}",
    ),
    Acts(
        "reward.reward_manager.name",
        "reward.reward_manager.name",
        only=("prime", "remote", "rate_limited"),
        values=dict.fromkeys(["prime", "remote", "rate_limited"], "naive"),
        note="Scoring always runs in reward.num_workers processes, with no limit on its rate",
    ),
    Acts(
        "algorithm.adv_estimator",
        "algorithm.adv_estimator",
        only=("grpo_vectorized", "rloo_vectorized"),
        values={"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    ),
    Acts("{actor,critic}.freeze_vision_tower", "{model,critic.model}.freeze_vision_tower"),
    Acts(
        "trainer.v1.trainer_mode",
        "rollout.long_tail.mode",
        only=("colocate_async",),
        values={"colocate_async": "partial"},
        also=lambda _: {f"{ROLLOUT}.long_tail.max_off_policy_strategy": "drop"},
    ),
    Acts("trainer.v1.colocate_async.num_warmup_batches", "rollout.long_tail.extra_ratio"),
    Acts(
        "trainer.v1.sampler.max_off_policy_{threshold,strategy}",
        "rollout.long_tail.max_off_policy_{threshold,strategy}",
    ),
    Acts("data.gen_batch_size", "algorithm.filter_groups.gen_batch_size"),
    Acts("rollout.name", "rollout.name", only=("hf",), values={"hf": "embedded"}),
    Acts("rollout.dtype", "rollout.dtype", only=tuple(_LONG_DTYPES), values=_LONG_DTYPES),
    NoEffect("trainer.resume_from_path", "that is the default", only=(False,)),
    Acts(
        "rollout.checkpoint_engine.backend",
        "rollout.checkpoint_engine.backend",
        only=("naive",),
        values={"naive": "auto"},
    ),
    Acts("rollout.update_weights_bucket_megabytes", "rollout.checkpoint_engine.update_weights_bucket_megabytes"),
    Acts("trainer.{save,test}_freq", "trainer.{save,test}_freq", only=(False,), values={False: -1}),
    *(
        Acts(
            f"trainer.{name}_freq",
            f"trainer.{name}_freq_unit",
            only=("after_each_epoch",),
            values={"after_each_epoch": "epoch"},
            also=_each_epoch(name),
            note=f"{name}_freq is then 1",
        )
        for name in ("save", "test")
    ),
    NoEffect("trainer.remove_previous_ckpt_in_save", "that is the default", only=(False,)),
    Acts(
        "trainer.remove_previous_ckpt_in_save",
        "trainer.max_actor_ckpt_to_keep",
        values={True: 1},
        also=lambda _: {"trainer.max_critic_ckpt_to_keep": 1},
        note="The same goes for the critic",
    ),
    Acts("critic.{model.fsdp_config,fsdp_config}.*", "critic.fsdp.*"),
    *(Acts(f"{role}.{{grad_clip,optim.grad_clip}}", f"{role}.optim.clip_grad") for role in ("actor", "critic")),
    *(
        Acts(f"{role}.optim.{{warmup_style,lr_decay_style}}", f"{role}.optim.lr_scheduler_type")
        for role in ("actor", "critic")
    ),
    *(
        Acts(
            f"{role}.optim.min_lr",
            f"{role}.optim.min_lr_ratio",
            convert=_share_of(f"{path}.optim.lr"),
            note="Divided by lr",
        )
        for role, path in [("actor", ACTOR), ("critic", CRITIC)]
    ),
    *(
        Acts(key, f"{key}_per_gpu", convert=_per_device(role), note="Divided by the data-parallel size")
        for key, role in [
            ("actor.ppo_micro_batch_size", ACTOR),
            ("critic.ppo_micro_batch_size", CRITIC),
            ("rollout.log_prob_micro_batch_size", ACTOR),
            ("ref.log_prob_micro_batch_size", REFERENCE),
        ]
    ),
    Acts(
        f"{_ROLES}.megatron.{{tensor,pipeline,expert}}_model_parallel_size",
        f"{_ROLES}.{{tensor,pipeline,expert}}_model_parallel_size",
    ),
    Acts(f"{_ROLES}.veomni.expert_parallel_size", f"{_ROLES}.expert_model_parallel_size"),
    Acts(f"{_FSDP}.turbo_config.distributed.expert_parallel_size", f"{_ROLES}.expert_model_parallel_size"),
    Acts(f"{_ROLES}.engine.ep", f"{_ROLES}.expert_model_parallel_size"),
    *(Acts(spelling, f"{_ROLES}.ulysses_sequence_parallel_size") for spelling in _CONTEXT_SIZES),
    Acts(
        f"{_TRAINED_FSDP}.mixed_precision.reduce_dtype",
        f"{_TRAINED_FSDP}.reduce_dtype",
        only=("bf16", "fp32", "bfloat16", "float32"),
        values={"bfloat16": "bf16", "float32": "fp32"},
    ),
    Acts(f"{_FSDP}.reshard_after_forward", f"{_FSDP}.keep_gathered", only=(False,), values={False: True}),
    NoEffect("actor.{megatron,veomni}.router_replay.mode", "that is the default", only=("disabled",)),
    Acts("actor.{megatron,veomni}.router_replay.mode", "actor.router_replay.mode"),
    Acts(
        f"{_TRAINED}.megatron.override_transformer_config.moe_{{aux,z}}_loss_coeff",
        f"{_TRAINED}.moe_{{aux,z}}_loss_coeff",
    ),
    Acts(
        f"{_TRAINED}.megatron.override_transformer_config.moe_router_load_balancing_type",
        f"{_TRAINED}.moe_aux_loss_coeff",
        only=("none",),
        values={"none": 0.0},
    ),
    Acts(f"{_MODELS}.override_config.moe_config.freeze_moe_router", f"{_MODELS}.freeze_moe_router"),
    Acts(f"{_ROLES}.megatron.{{param,optimizer}}_offload", f"{_FSDP}.{{param,optimizer}}_offload"),
    Acts(
        _COMPUTE_DTYPES,
        "trainer.precision",
        only=("float32", "fp32"),
        values={"float32": "fp32"},
    ),
    Acts(f"{_MODELS}.override_config.model_config.*", f"{_MODELS}.override_config.*"),
    NoEffect(f"{_MODELS}.lora.rank", "that is the default", only=(0,)),
    *(
        Acts(
            f"{model}.lora.rank",
            f"{model}.lora_rank",
            also=_megatron_lora(path),
            note="alpha then defaults to 32, and the draw to xavier",
        )
        for model, path in [("model", MODEL), ("critic.model", f"{CRITIC}.model")]
    ),
    Acts(f"{_MODELS}.lora.{{alpha,lora_A_init_method,adapter_path}}", f"{_MODELS}.lora_{{alpha,init,adapter_path}}"),
    Acts(
        f"{_MODELS}.lora.{{target,exclude}}_modules",
        f"{_MODELS}.{{target,exclude}}_modules",
        convert=_layer_names,
        note="linear_qkv and the like become Hugging Face's names",
    ),
    NoEffect("trainer.logger", "metrics.jsonl in the run's folder always has every metric", only=_OTHER_LOGGERS),
    NoEffect(
        "ray_kwargs.ray_init.runtime_env.py_executable",
        "that command only works in verl's repository, so workers use the driver's interpreter",
        like=r"uv .*--(all-packages|extra (vllm|sglang|fsdp|megatron))\b.*",
    ),
]

_NOT_BUILT: list[Answer] = [
    NotBuilt("data.{video,audio}_key", "inputs are text and images only", off=("videos", "audios")),
    NotBuilt(
        "data.{sampler.class_path,sampler.class_name,datagen.*}",
        "rows are drawn by data.shuffle and data.train_weights",
    ),
    NotBuilt("data.tokenizer", f"use {MODEL}.tokenizer_path"),
    NotBuilt("trainer.device", "only CUDA GPUs and CPUs are supported", only=("npu",)),
    NotBuilt("trainer.v1.trainer_mode", "generation and training take turns. Use colocate_async", off=("sync",)),
    NotBuilt("async_training.* rollout.skip_rollout", "each step trains on its own fresh rollouts", off=(False,)),
    NotBuilt("trainer.default_hdfs_dir", "checkpoints go to a mounted folder, trainer.default_local_dir"),
    NotBuilt(
        "algorithm.adv_estimator",
        "write it as your own estimator, file.py:function",
        only=("optimal_token_baseline", "tir_optimal_token_baseline"),
    ),
    NotBuilt(
        "actor.policy_loss.loss_mode", "write it as your own loss, file.py:function", only=("clip_cov", "kl_cov", "dro")
    ),
    NotBuilt("actor.policy_loss.loss_mode", "set algorithm.rollout_correction.bypass_mode", only=("bypass_mode",)),
    NotBuilt("algorithm.use_pf_ppo", "rows are never resampled", off=(False,)),
    NotBuilt("model.mtp.enable_train", "draft layers are not trained, though enable_rollout uses them", off=(False,)),
    NotBuilt(
        f"critic.model.mtp.enable{{,_train,_rollout}} {_ENGINES}.mtp.enable{{,_train,_rollout}}",
        f"only the policy generates with drafts, which {MODEL}.mtp sets",
        off=(False,),
    ),
    NotBuilt(f"{_MODELS}.hf_config_path", "use override_config"),
    NotBuilt(
        "{model,critic.model,reward_model.model}.external_lib",
        "put model code in the model's folder, and set trust_remote_code",
    ),
    NotBuilt("reward_model.model.override_config.*", "edit the reward model's config.json"),
    NotBuilt(f"{_MODELS}.lora.type", "only plain LoRA is built", off=("lora",)),
    NotBuilt(f"{_MODELS}.lora.dropout", "dropout would change the importance ratio", off=(0,)),
    NotBuilt(f"{_MODELS}.lora.lora_B_init_method", "an adapter starts as no change", off=("zero",)),
    NotBuilt(f"{_TRAINED}.optim.optimizer", "the optimizer is AdamW", off=("adamw", "adam")),
    NotBuilt(f"{_TRAINED}.optim.optimizer_impl", "the optimizer is torch's AdamW", off=("torch.optim",)),
    NotBuilt(f"{_TRAINED}.optim.weight_decay_incr_style", "weight decay is constant", off=("constant",)),
    NoEffect(
        f"{_TRAINED}.optim.override_optimizer_config.{{optimizer_cpu_offload,optimizer_offload_fraction,"
        "overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer}",
        "the optimizer steps on the device in fp32. To save memory here, set optimizer_offload",
    ),
    NotBuilt(f"{_TRAINED}.optim.override_optimizer_config.*", "AdamW takes lr, betas and weight_decay"),
    NotBuilt(_COMPUTE_DTYPES, "compute is bf16 or fp32", only=("float16", "fp16")),
    NotBuilt(
        f"{_ROLES}.megatron.override_transformer_config.{{mtp_num_layers,fp8}}",
        "draft layers are not trained, and there is no fp8 training",
        off=(0, False),
    ),
    NotBuilt(
        f"{_TRAINED}.megatron.override_transformer_config.moe_router_load_balancing_type",
        "the balance loss is over the whole mini-batch",
        off=("aux_loss", "global_aux_loss"),
    ),
    NotBuilt(
        f"{_TRAINED}.megatron.override_transformer_config.moe_router_bias_update_rate",
        "a router's bias for balance stays as it is",
        off=(0,),
    ),
    NotBuilt(f"{_ROLES}.megatron.use_dist_checkpointing", "models start from Hugging Face weights", off=(False,)),
    NotBuilt("{actor,ref,critic,reward_model}.load_weight", "models start from their weights", off=(True,)),
    NotBuilt("ref.{,megatron.,veomni.}router_replay.mode", "the reference routes by itself", off=("disabled",)),
    NotBuilt(f"{_ENGINES}.name", "the engines are embedded, vllm and sglang", only=("trtllm",)),
    NotBuilt("rollout.logprobs_mode", "log-probs are those of the sampled distribution", off=("processed_logprobs",)),
    NotBuilt(f"{_ENGINES}.quantization_config_file", "use quantization and engine_kwargs"),
    *(
        NotBuilt(f"{_ENGINES}.disaggregation.{names}", "every server prefills and decodes", off=off)
        for names, off in [
            ("enabled", (False,)),
            ("{prefill,decode}_replicas", (1,)),
            ("transfer_backend", ("nixl",)),
            ("{decode_tensor_model_parallel_size,bootstrap_port,ib_device}", ()),
        ]
    ),
    NotBuilt("rollout.multi_turn.interaction_config_path", "write the interaction as an agent"),
    NotBuilt("rollout.agent.{agent_loop_manager_class,custom_async_server.*}", "write it as an agent"),
    NotBuilt(
        "reward.reward_manager.{source,module.path}",
        "there are no custom reward managers: use reward.custom_reward_function or reward.components",
        off=("register",),
    ),
]

_NO_EFFECT: list[Answer] = [
    NoEffect(
        f"model_engine {_ROLES}.strategy {_FSDP}.strategy reward_model.strategy",
        "one backend runs every layout: FSDP2, with tensor_model_parallel_size and pipeline_model_parallel_size",
    ),
    NoEffect("reward_model.ulysses_sequence_parallel_size", "a reward model runs in an engine, with that one's layout"),
    NoEffect(f"{_ROLES}.megatron.sequence_parallel", "tensor-parallel ranks divide the tokens of every packed model"),
    NoEffect(f"{_FSDP}.reshard_after_forward", "the plan keeps weights gathered where they fit. See keep_gathered"),
    NoEffect(
        f"{_ROLES}.{{megatron.expert_tensor_parallel_size,engine.etp}}",
        "a device computes whole experts. To save memory here, raise expert_model_parallel_size",
    ),
    NoEffect(f"{_ENGINES}.moe_tensor_parallel_size", "it follows from the server's other sizes"),
    NoEffect(
        "rollout.enable_rollout_routing_replay", "the engine records routes exactly when actor.router_replay.mode is R3"
    ),
    NoEffect("rollout.moe_load_balance_metrics_interval", "every step logs the load of its updates, as actor/moe/*"),
    NoEffect(
        f"{_ROLES}.megatron.override_transformer_config.moe_router_enable_expert_bias",
        "a router has the bias that the model's own code gives it",
    ),
    NoEffect(
        "ref.megatron.override_transformer_config."
        "moe_{aux_loss_coeff,z_loss_coeff,router_load_balancing_type,router_bias_update_rate}",
        "the reference has no loss",
    ),
    NoEffect(
        f"{_MODELS}.tiled_mlp.* "
        f"{_ROLES}.megatron.override_transformer_config.recompute_{{granularity,method,num_layers,modules}}",
        f"whole layers are recomputed. {_BUDGET}, or set enable_activation_offload",
    ),
    NoEffect(
        f"{_FSDP}.offload_policy ref.fsdp_config.optimizer_offload {_ROLES}.megatron.grad_offload",
        "gradients are freed after each update. To save memory here, set param_offload and optimizer_offload",
    ),
    NoEffect(
        f"{_ROLES}.entropy_{_ENTROPY} {_FSDP}.entropy_{_ENTROPY} "
        "{model,critic.model,actor}.{use_fused_kernels,fused_kernel_options.*} "
        "distillation.distillation_loss.{use_chunked_topk,chunked_topk_chunk_size}",
        "the output head always runs in chunks, which saves that memory",
    ),
    NoEffect(
        f"{_FSDP}.{{model_dtype,dtype,mixed_precision.*}} {_ROLES}.megatron.dtype {_MODELS}.lora.dtype",
        "master weights are fp32, and trainer.precision sets the compute. "
        "To save memory here, use more devices, optimizer_offload or LoRA",
    ),
    NoEffect(
        f"{_ROLES}.use_torch_compile actor.{{use_remove_padding,use_prefix_grouper}} "
        f"{_MODELS}.{{use_liger,lora.a2a_experimental}} {_MODELS}.override_config.{{,_}}attn_implementation "
        f"{_FSDP}.{{use_torch_compile,forward_prefetch,use_orig_params,wrap_policy.*}} "
        f"{_FSDP}.{{forward_only,turbo_config.distributed.ep_plan.*}} {_ROLES}.veomni.moe_implementation "
        f"{_ROLES}.megatron.{{virtual_pipeline_model_parallel_size,use_mbridge,vanilla_mbridge,use_distributed_optimizer,"
        "use_remove_padding,forward_only,dist_checkpointing_path,dist_checkpointing_prefix} "
        f"{_ROLES}.megatron.override_{{ddp,mcore_model}}_config.* "
        f"{_ROLES}.megatron.override_transformer_config.{{{_MEGATRON_KERNELS}}}",
        "Lockstep chooses its own kernels, packing and schedule",
    ),
    NoEffect(f"{_FSDP}.{{seed,full_determinism}} {_ROLES}.megatron.seed", "see trainer.seed and trainer.deterministic"),
    NoEffect(
        f"{_ENGINES}.{{layered_summon,multi_stage_wake_up,layer_name_map.*,checkpoint_engine.engine_kwargs.*}} "
        f"{_MODELS}.lora.merge",
        "engines always get merged weights, in buckets, before their cache wakes. "
        "To save memory here, lower update_weights_bucket_megabytes",
    ),
    NoEffect(
        f"{_ENGINES}.{{mode,skip_tokenizer_init,calculate_log_probs}} "
        "rollout.multi_turn.{use_inference_chat_template,tokenization_sanity_check_mode}",
        "engines always take token ids and return their log-probs, and nothing is tokenized twice",
    ),
    NoEffect("data.{image_patch_size,return_multi_modal_inputs}", "the model's own image processor sizes the images"),
    NoEffect("actor.calculate_entropy trainer.balance_batch data.return_raw_chat", "it is always done"),
    NoEffect(
        "actor.{calculate_sum_pi_squared,sum_pi_squared_checkpointing} algorithm.pf_ppo.* "
        "actor.policy_loss.{clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef,dro_beta} "
        f"{_MODELS}.lora.{{dropout_position,freeze_vision_model,freeze_vision_projection,freeze_language_model}} "
        "model.mtp.{detach_encoder,mtp_loss_scaling_factor} "
        f"critic.model.mtp.* {_ENGINES}.{{mtp,engine_kwargs.trtllm}}.* {_TRAINED}.optim.lr_wsd_decay_{{style,steps}} "
        "{actor,ref}.{,megatron.,veomni.}router_replay.{record,replay}_file "
        "trainer.v1.* "
        "rollout.skip_dump_dir reward.reward_manager.module.name",
        "it tunes something that is not built",
    ),
    NoEffect(
        f"rollout.{{over_sample_rate,multi_turn.num_repeat_rollouts}} {_ROLES}.rollout_n "
        f"{_TRAINED}.optim.total_training_steps "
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
        "critic.forward_{max_token_len_per_gpu,micro_batch_size,micro_batch_size_per_gpu}",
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
        f"data.{{dataloader_num_workers,filter_overlong_prompts_workers,use_shm}} {_MODELS}.use_shm transfer_queue.* "
        "actor_rollout_ref.hybrid_engine critic.nccl_timeout algorithm.filter_groups.max_inflight_gen_batches "
        "trainer.{use_v1,use_legacy_worker_impl,ray_wait_register_center_timeout}",
        "it tunes a part of verl that has no counterpart",
    ),
    NoEffect(
        f"{_TRAINED}.checkpoint.async_save",
        "every checkpoint is written in the background, if the host has room for a copy of the state",
    ),
    NoEffect(
        f"{_TRAINED}.optim.use_checkpoint_opt_param_scheduler trainer.{{esi_redundant_time,del_local_ckpt_after_load}}",
        "a resume takes its schedule from the config and removes nothing, and SIGTERM makes a save. "
        "See also trainer.save_interval_minutes",
    ),
    NoEffect(
        "global_profiler.* {actor,ref,critic,rollout,reward_model}.profiler.* rollout.{trace,prometheus}.* "
        "ray_kwargs.timeline_json_file",
        "verl's profilers and tracers are not built. See trainer.profile_steps and trainer.rollout_data_dir",
    ),
]

_THE_REST = NotBuilt(
    f"{_ROLES}.megatron.override_transformer_config.*",
    "the model is as its Hugging Face config says. To change that, use override_config",
    off=(False, "none"),
)

TABLE = [*_SPELLINGS, *_NOT_BUILT, *_NO_EFFECT, _THE_REST]
