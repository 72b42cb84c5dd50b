"""LoRA: adapters on linear layers, through `peft`, and on fused experts."""
