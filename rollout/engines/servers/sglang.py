"""SGLang 1.0."""

import base64
import json
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from configs.schema import RolloutConfig
from rollout.engines.protocol import ScoreRequest
from rollout.engines.servers.dialect import (
    Call,
    Chunk,
    Launch,
    Scored,
    ServerSpec,
    biases_against,
    image_urls,
    stream_interval,
)
from rollout.engines.servers.interpreter import cuda_runtime_folders
from rollout.engines.servers.plugins.lockstep_transport import Ticket
from workers.decoding.requests import Drafts, Request
from workers.media.refs import Media
from workers.model.vision.tokens import PictureTokens

_LOADER = "lockstep_sglang.load_bucket"
_FIXED_FLAGS = {
    "host": "127.0.0.1",
    "sampling-defaults": "openai",
    "skip-tokenizer-init": True,  # A tokenizer would add stop tokens of its own.
    "incremental-streaming-output": True,
    "custom-weight-loader": _LOADER,
}
# SGLang keeps the last few positions of its context to itself.
_RESERVED_POSITIONS = 8
# Otherwise the draft layers are offered each bucket too, and a bucket can be received only once.
_POLICY_ONLY = {"selector": "target"}


def _memory_saver_environment(spec: ServerSpec) -> dict[str, str]:
    # The saver is preloaded into SGLang's workers, so it needs the CUDA runtime before torch has loaded its copy.
    folders = [*cuda_runtime_folders(spec.config, spec.section), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)),
        # Without this the memory of the CUDA graphs stays taken during sleep.
        "SGLANG_MEMORY_SAVER_CUDA_GRAPH": os.environ.get("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1"),
    }


def _draft_flags(spec: ServerSpec) -> dict[str, Any]:
    mtp = spec.mtp
    flags = {
        "speculative-num-draft-tokens": mtp.speculative_num_draft_tokens,
        # Below 1 it accepts drafts that the policy would not have sampled.
        "speculative-accept-threshold-single": 1.0,
        "speculative-accept-threshold-acc": 1.0,
    }
    if not spec.uses_draft_layers:
        # N-grams take no steps, but for a short draft SGLang would work out a count of 0.
        return flags | {"speculative-algorithm": "NGRAM", "speculative-num-steps": 1}
    # Draft layers take positions of the context for their candidates.
    candidates = max(mtp.speculative_num_steps * mtp.speculative_eagle_topk, mtp.speculative_num_draft_tokens)
    return flags | {
        "speculative-algorithm": "EAGLE",
        "speculative-num-steps": mtp.speculative_num_steps,
        "speculative-eagle-topk": mtp.speculative_eagle_topk,
        "speculative-draft-load-format": spec.draft_load_format,
        "enable-draft-weights-cpu-backup": spec.config.free_cache_engine,
        "context-length": spec.context_length + _RESERVED_POSITIONS + candidates,
    }


def _drafts_in(meta: dict[str, Any]) -> Drafts | None:
    if not meta.get("spec_verify_ct"):
        return None
    return Drafts(meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"], meta["spec_verify_ct"])


def _with_images(ids: Sequence[int], media: Media, pictures: PictureTokens) -> dict[str, Any]:
    lone = pictures.with_lone_placeholders(ids)
    return {"input_ids": lone, "image_data": image_urls(media), "return_prompt_token_ids": True}


class SGLang:
    key_variable = "SGLANG_ADMIN_API_KEY"
    reserved_flags = frozenset(
        [*_FIXED_FLAGS, "port", "api-key", "admin-api-key", "model-path", "enable-draft-weights-cpu-backup"]
        + [f"speculative-{name}" for name in ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")]
        + [f"speculative-{name}" for name in ("accept-threshold-single", "accept-threshold-acc", "draft-load-format")]
        + ["speculative-token-map"]  # With it the draft layers get a copy of the head, which no sync reaches.
        + ["is-embedding", "disaggregation-mode", "tp-size", "dp-size", "pp-size", "enable-return-routed-experts"]
        + ["nnodes", "node-rank", "dist-init-addr", "nccl-init-addr"]
        + [f"{kind}-parallel-size" for kind in ("tensor", "data", "pipeline")]
    )
    negation_prefix: str | None = None

    def devices_per_server(self, config: RolloutConfig) -> int:
        """With `--dp-size` SGLang takes weights only from a model folder, so each data-parallel rank is a server."""
        return config.devices_per_replica // config.data_parallel_size

    def launch(self, spec: ServerSpec, port: int, scratch: Path) -> Launch:
        config = spec.config
        untied = {"tie_word_embeddings": False} if spec.unties_head else {}
        flags = {
            **_FIXED_FLAGS,
            "port": port,
            "model-path": spec.model.location,
            "dtype": spec.dtype,
            "load-format": spec.load_format,
            "quantization": config.quantization,
            "trust-remote-code": spec.model.trust_remote_code,
            "json-model-override-args": {**spec.config_changes, **untied} or None,
            "tp-size": config.tensor_model_parallel_size,
            "pp-size": config.pipeline_model_parallel_size,
            "ep-size": config.expert_ranks if config.expert_ranks > 1 else None,
            "enable-return-routed-experts": bool(spec.routes),
            "mem-fraction-static": config.gpu_memory_utilization,
            "enable-memory-saver": config.free_cache_engine,
            "disable-decode-cuda-graph": config.enforce_eager,
            "disable-prefill-cuda-graph": config.enforce_eager,
            "context-length": spec.context_length + _RESERVED_POSITIONS,
            "max-running-requests": config.max_num_seqs,
            "max-prefill-tokens": config.max_num_batched_tokens,
            "chunked-prefill-size": config.max_num_batched_tokens if config.enable_chunked_prefill else -1,
            "disable-radix-cache": not config.enable_prefix_caching,
            "enable-weights-cpu-backup": config.free_cache_engine and spec.task != "policy",
            "is-embedding": spec.task == "classifier",
            "cuda-graph-bs-decode": list(config.cudagraph_capture_sizes or ()) or None,
            "schedule-policy": config.scheduling_policy,
            "enable-metrics": not config.disable_log_stats,
            "skip-server-warmup": True,
            "log-level-http": "warning",
        }
        environment = {
            "SGLANG_HOST_IP": spec.address,
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        }
        if spec.mtp.is_on:
            flags |= _draft_flags(spec)
            environment["SGLANG_SIMULATE_ACC_LEN"] = "-1"  # Left over from a benchmark, it would accept any draft.
        if pictures := spec.pictures:
            flags["limit-mm-data-per-request"] = None if pictures.limit is None else {"image": pictures.limit}
            flags["mm-process-config"] = {"image": dict(pictures.options)} if pictures.options else None
            # Else it decodes the ids to find the images, and trips over a reply that spells "<image>".
            flags["enable-token-space-processor"] = True
            environment["SGLANG_MM_AVOID_RETOKENIZE"] = "1"
        if span := spec.span:
            rendezvous = f"{span.addresses[0]}:{span.rendezvous_port}"
            flags |= {"nnodes": len(span.addresses), "node-rank": span.node, "dist-init-addr": rendezvous}
        else:  # Its workers' usual rendezvous listens on every interface.
            environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/workers"
        if spec.device_type == "cuda" and config.free_cache_engine:
            environment |= _memory_saver_environment(spec)
        return Launch(["-m", "sglang.launch_server"], flags, environment)

    def generate(self, request: Request, config: RolloutConfig, pictures: PictureTokens | None = None) -> Call:
        sampling = request.sampling
        parameters = {
            "max_new_tokens": request.max_new_tokens,
            "sampling_seed": request.seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": sampling.stop_ids,
            "ignore_eos": not sampling.stop_ids,
            "stream_interval": stream_interval(request),
        }
        if sampling.banned_ids:
            parameters["logit_bias"] = biases_against(sampling.banned_ids)
        body = {"input_ids": request.prompt_ids, "sampling_params": parameters, "return_logprob": True, "stream": True}
        if pictures and request.media:
            body |= _with_images(request.prompt_ids, request.media, pictures)
        if sampling.records_routes:
            body |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
        return Call("/generate", body | {"return_sampling_mask": sampling.records_sets})

    def read_chunk(self, event: dict[str, Any]) -> Chunk:
        meta = event["meta_info"]
        log_probs = [entry[0] for entry in meta.get("output_token_logprobs") or ()]
        if sets := meta.get("output_token_sampling_mask") or ():
            log_probs = meta["output_token_sampling_logprobs"]  # Normalised over each set.
        versions = {meta["weight_version"], *(span["version"] for span in meta.get("weight_versions") or ())}
        encoded = meta.get("routed_experts")
        routes = np.frombuffer(base64.b64decode(encoded), np.int32) if encoded else None
        finish_reason = (meta["finish_reason"] or {}).get("type")
        prompt_ids = event.get("prompt_token_ids")
        drafts = _drafts_in(meta)
        return Chunk(event["output_ids"], log_probs, finish_reason, versions, sets, routes, prompt_ids, drafts)

    def abort(self) -> list[Call]:
        return [Call("/abort_request", {"abort_all": True})]

    def classify(self, ids: list[int]) -> Call:
        return Call("/classify", {"input_ids": ids})

    def read_logits(self, reply: Any) -> list[float]:
        logits = reply["embedding"]
        return logits if isinstance(logits, list) else [logits]

    def score(self, request: ScoreRequest, pictures: PictureTokens | None) -> Call:
        body = {
            "input_ids": request.ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": request.positions[0] - 1,  # The token at this place gets none.
            "top_logprobs_num": request.top_k,
        }
        if pictures and request.media:
            body |= _with_images(request.ids, request.media, pictures)
        return Call("/generate", body)

    def read_scores(self, request: ScoreRequest, reply: Any) -> Scored:
        meta = reply["meta_info"]
        # By our ids, since it reports the vocabulary's last one as 0.
        own = zip(request.ids[request.positions[0] :], meta["input_token_logprobs"][1:], strict=True)
        log_probs = [{token: entry[0]} for token, entry in own]
        if request.top_k:
            for place, top in zip(log_probs, meta["input_top_logprobs"][1:], strict=True):
                place |= {token: log_prob for log_prob, token, _ in top}
        return Scored(log_probs, reply.get("prompt_token_ids"))

    def wake(self) -> list[Call]:
        return [Call("/resume_memory_occupation", {})]

    def sleep(self, keep_weights: bool) -> list[Call]:
        """Whether it keeps them was set by a flag."""
        # Flushing waits until the scheduler is idle, which can be a moment after its last reply.
        return [Call("/flush_cache?timeout=60"), Call("/release_memory_occupation", {})]

    def begin_update(self, asleep: bool) -> list[Call]:
        waking = [Call("/resume_memory_occupation", {"tags": ["weights"]})] if asleep else []
        return [*waking, Call("/begin_weight_update", _POLICY_ONLY)]

    def load_bucket(self, tickets: Sequence[Ticket]) -> list[Call]:
        payloads = [pickle.dumps([(json.dumps(ticket), torch.zeros(1))]) for ticket in tickets]
        encoded = [base64.b64encode(payload).decode() for payload in payloads]
        body = {"serialized_named_tensors": encoded, "load_format": _LOADER, "flush_cache": False}
        return [Call("/update_weights_from_tensor", body | _POLICY_ONLY)]

    def finish_update(self, version: str, asleep: bool) -> list[Call]:
        return [
            Call("/end_weight_update", {}),
            *(self.wake() if asleep else []),
            Call("/update_weight_version", {"new_version": version, "abort_all_requests": False}),
            Call("/flush_cache?timeout=60"),
        ]
