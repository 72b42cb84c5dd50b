"""vLLM and SGLang servers. `plugins/` runs inside them; nothing else here imports an engine."""
