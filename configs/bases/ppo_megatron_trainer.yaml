model_engine: megatron
