"""Everything that it takes to run the servers on a CPU, with `plugins/cpu/`. The GPU path uses none of it."""

import os

from rollout.engines.servers.dialect import PLUGINS, Launch, ServerSpec


def adapt_to_cpu(launch: Launch, spec: ServerSpec, threads: int) -> None:
    config = spec.config
    launch.python_path.append(PLUGINS / "cpu" / f"{config.name}_path")
    launch.environment["OMP_NUM_THREADS"] = str(threads)
    if config.name == "vllm":
        launch.flags |= {
            "enforce-eager": True,
            "enable-sleep-mode": None,  # Sleeping still answers, and frees nothing.
            "gpu-memory-utilization": 0.05,  # Only checked against free memory: the next flag sizes the cache.
            "kv-cache-memory-bytes": "1G",
            "worker-extension-cls": "lockstep_vllm_cpu.WorkerExtension",
            "weight-transfer-config": {"backend": "lockstep_cpu"} if spec.task == "policy" else None,
        }
        launch.environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
        if spec.span:
            launch.environment["LOCKSTEP_NODE_DEVICES"] = str(config.devices_per_replica // len(spec.span.addresses))
        return
    launch.flags |= {
        "device": "cpu",
        "attention-backend": "torch_native",
        "sleep-on-idle": True,  # An idle scheduler would spin on the cores that training needs.
        "enable-memory-saver": None,
        "enable-weights-cpu-backup": None,
        "mem-fraction-static": None,
        "max-total-tokens": max(8192, 2 * spec.context_length),
    }
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    launch.environment |= {
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_NCCL_SO_PATH": "none",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * config.devices_per_replica),
    }
    if spec.mtp.is_on:
        launch.environment |= {"TRITON_INTERPRET": "1", "SGLANG_NATIVE_MOVE_KV_CACHE": "1"}
