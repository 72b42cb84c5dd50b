# A reward model's engine, with every key that verl's section has.
reward:
  _target_: configs.schema.RewardConfig
  reward_model:
    _target_: configs.schema.RewardModelConfig
    enable: true
    rollout:
      _target_: configs.schema.RolloutConfig
      name: sglang
      dtype: float32
      gpu_memory_utilization: 0.5
      enforce_eager: true
      free_cache_engine: true
      tensor_model_parallel_size: 1
      data_parallel_size: 1
      pipeline_model_parallel_size: 1
      max_num_batched_tokens: 8192
      max_model_len: null
      max_num_seqs: 64
      enable_chunked_prefill: true
      enable_prefix_caching: true
      quantization: null
      engine_kwargs: {}
      prompt_length: 200
      response_length: 100
      temperature: 1.0
      top_k: -1
      top_p: 1
      do_sample: true
      n: 3
      ignore_eos: false
      expert_parallel_size: 1
      cudagraph_capture_sizes: null
      load_format: auto
      layered_summon: false
      scheduling_policy: fcfs
      multi_stage_wake_up: false
      limit_images: null
      disable_log_stats: true
      skip_tokenizer_init: false
      quantization_config_file: null
      mtp: null
      disaggregation:
        enabled: false
        prefill_replicas: 1
        decode_replicas: 1
        decode_tensor_model_parallel_size: null
        transfer_backend: nixl
        bootstrap_port: null
        ib_device: null
