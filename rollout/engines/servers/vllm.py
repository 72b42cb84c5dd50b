"""vLLM 0.32."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from configs.schema import RolloutConfig
from rollout.engines.protocol import ScoreRequest
from rollout.engines.servers.dialect import (
    Call,
    Chunk,
    Launch,
    Scored,
    ServerSpec,
    Span,
    biases_against,
    image_urls,
    stream_interval,
)
from rollout.engines.servers.plugins.lockstep_transport import Ticket
from workers.decoding.requests import Drafts, Request
from workers.media.refs import Media
from workers.model.vision.tokens import PictureTokens

_FIXED_FLAGS = {
    "host": "127.0.0.1",
    "middleware": "lockstep_guard.RequireKey",
    "enable-scale-out": True,  # Opens the route for tokens in and out.
    "logprobs-mode": "processed_logprobs",
    "generation-config": "vllm",
    "worker-extension-cls": "lockstep_vllm.WorkerExtension",
    "weight-transfer-config": {"backend": "lockstep"},
}


def _span_flags(span: Span) -> dict[str, Any]:
    """vLLM works out from these which tensor, pipeline and data-parallel ranks a node has."""
    flags = {
        "nnodes": len(span.addresses),
        "node-rank": span.node,
        "master-addr": span.addresses[0],
        "master-port": span.rendezvous_port,
        "data-parallel-rpc-port": span.handshake_port,
    }
    return flags | {"headless": True, "api-server-count": None} if span.node else flags


def _image_flags(pictures: PictureTokens) -> dict[str, Any]:
    limits = {"video": 0} if pictures.limit is None else {"image": pictures.limit, "video": 0}
    return {
        "skip-tokenizer-init": None,
        "language-model-only": None,
        "limit-mm-per-prompt": limits,
        "mm-processor-kwargs": dict(pictures.options) or None,
    }


def _draft_flags(spec: ServerSpec) -> dict[str, Any]:
    drafts: dict[str, Any] = {"method": spec.mtp.method, "num_speculative_tokens": spec.mtp.num_speculative_tokens}
    flags: dict[str, Any] = {"speculative-config": drafts, "per-request-spec-decode-metrics": "summary"}
    if spec.uses_draft_layers:
        drafts["draft_load_config"] = {"load_format": spec.draft_load_format}
        # This leaves out the embeddings and the head, which are the policy's own and come back with each sync.
        flags["sleep-preserve-parameter-names"] = ["draft.*"]
    else:
        drafts |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5}  # By itself it looks only for matches of 5.
    return flags


def _drafts_in(event: dict[str, Any]) -> Drafts | None:
    counts = (event.get("metrics") or {}).get("speculative_decoding")
    if not counts:
        return None
    return Drafts(counts["num_draft_tokens"], counts["num_accepted_draft_tokens"], counts["num_spec_steps"])


def _with_images(ids: Sequence[int], media: Media, pictures: PictureTokens) -> dict[str, Any]:
    parts = [{"type": "image_url", "url": url} for url in image_urls(media)]
    return {"token_ids": pictures.with_markers(ids, media), "content_parts": parts, "return_token_ids": True}


class VLLM:
    key_variable = "LOCKSTEP_SERVER_KEY"
    reserved_flags = frozenset(
        [*_FIXED_FLAGS, "port", "runner", "uds", "api-key", "model", "kv-transfer-config"]
        + ["speculative-config", "spec-method", "spec-model", "spec-tokens"]
        + ["per-request-spec-decode-metrics", "sleep-preserve-parameter-names"]
        + ["enable-return-routed-experts", "nnodes", "node-rank", "master-addr", "master-port", "headless"]
        + [f"data-parallel-{name}" for name in ("address", "rpc-port", "size-local", "start-rank")]
        + [f"{kind}-parallel-size" for kind in ("tensor", "data", "pipeline")]
    )
    negation_prefix: str | None = "no-"

    def devices_per_server(self, config: RolloutConfig) -> int:
        return config.devices_per_replica

    def launch(self, spec: ServerSpec, port: int, scratch: Path) -> Launch:
        config = spec.config
        flags = {
            **_FIXED_FLAGS,
            "port": port,
            "dtype": spec.dtype,
            "load-format": spec.load_format,
            "quantization": config.quantization,
            "trust-remote-code": spec.model.trust_remote_code,
            "hf-overrides": dict(spec.config_changes) or None,
            "skip-tokenizer-init": True,
            "language-model-only": True,  # A multimodal model's processor would not start without a tokenizer.
            "tensor-parallel-size": config.tensor_model_parallel_size,
            "data-parallel-size": config.data_parallel_size,
            "api-server-count": 1,  # An abort reaches only the requests of the one that it is sent to.
            "pipeline-parallel-size": config.pipeline_model_parallel_size,
            "enable-expert-parallel": config.expert_ranks > 1 or None,
            "enable-return-routed-experts": bool(spec.routes) or None,
            "gpu-memory-utilization": config.gpu_memory_utilization,
            "enable-sleep-mode": config.free_cache_engine,
            "enforce-eager": config.enforce_eager,
            "max-model-len": spec.context_length,
            "max-num-seqs": config.max_num_seqs,
            "max-num-batched-tokens": config.max_num_batched_tokens,
            "enable-chunked-prefill": config.enable_chunked_prefill,
            "enable-prefix-caching": config.enable_prefix_caching,
            "cudagraph-capture-sizes": list(config.cudagraph_capture_sizes or ()) or None,
            "scheduling-policy": config.scheduling_policy,
            "disable-log-stats": config.disable_log_stats or None,
            "disable-uvicorn-access-log": True,
        }
        if spec.span:
            flags |= _span_flags(spec.span)
        if spec.pictures:
            flags |= _image_flags(spec.pictures)
        if spec.mtp.is_on:
            flags |= _draft_flags(spec)
        if spec.task != "policy":
            flags["weight-transfer-config"] = None
        if spec.task == "teacher":
            flags["max-logprobs"] = -1  # No limit.
        if spec.task == "classifier":
            # vLLM turns these two on where the model allows. Forced on an encoder, they would change its scores.
            optional = [name for name in ("enable-chunked-prefill", "enable-prefix-caching") if flags[name]]
            # Its pooling routes do not start without a tokenizer, though they are sent ids.
            flags |= {"runner": "pooling", "skip-tokenizer-init": None, **dict.fromkeys(optional)}
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": spec.address}
        if spec.routes:
            environment["VLLM_USE_V2_MODEL_RUNNER"] = "1"  # No other runner records them.
        return Launch(["-m", "lockstep_guard", "serve", spec.model.location], flags, environment)

    def generate(self, request: Request, config: RolloutConfig, pictures: PictureTokens | None = None) -> Call:
        sampling = request.sampling
        parameters = {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_k": max(sampling.top_k, 0),
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": sampling.stop_ids,
            "ignore_eos": True,  # Only our stop ids count.
            "logprobs": 0,
            "detokenize": False,
            "stream_interval": stream_interval(request),
        }
        if sampling.banned_ids:
            parameters["logit_bias"] = biases_against(sampling.banned_ids)
        if sampling.records_routes:
            parameters["routed_experts_prompt_start"] = request.routes_from
        body = {"token_ids": request.prompt_ids, "sampling_params": parameters, "stream": True}
        body["stream_options"] = {"include_usage": True}  # The counts of drafts come only with the usage.
        if pictures and request.media:
            body |= _with_images(request.prompt_ids, request.media, pictures)
        # Each data-parallel rank has its own prefix cache, and vLLM's balancer would scatter a group over them.
        rank = request.group % config.data_parallel_size
        return Call("/inference/v1/generate", body, {"X-data-parallel-rank": str(rank)})

    def read_chunk(self, event: dict[str, Any]) -> Chunk:
        if not event["choices"]:
            return Chunk([], [], None, set(), drafts=_drafts_in(event))
        [choice] = event["choices"]
        log_probs = [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content") or ()]
        versions = {span["version"] for span in choice.get("weight_versions") or ()}
        encoded = choice.get("routed_experts")
        routes = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else None
        prompt_ids = event.get("prompt_token_ids")
        return Chunk(choice["token_ids"] or [], log_probs, choice["finish_reason"], versions, (), routes, prompt_ids)

    def abort(self) -> list[Call]:
        return [Call("/abort_requests", {})]

    def classify(self, ids: list[int]) -> Call:
        return Call("/classify", {"input": [ids], "use_activation": False})

    def read_logits(self, reply: Any) -> list[float]:
        return list(reply["data"][0]["probs"])

    def score(self, request: ScoreRequest, pictures: PictureTokens | None) -> Call:
        parameters = {"max_tokens": 1, "prompt_logprobs": request.top_k, "detokenize": False}
        body = {"token_ids": request.ids, "sampling_params": parameters}
        if pictures and request.media:
            body |= _with_images(request.ids, request.media, pictures)
        return Call("/inference/v1/generate", body)

    def read_scores(self, request: ScoreRequest, reply: Any) -> Scored:
        places = reply["prompt_logprobs"][1:]
        log_probs = [{int(token): entry["logprob"] for token, entry in place.items()} for place in places]
        return Scored(log_probs, reply.get("prompt_token_ids"))

    def sleep(self, keep_weights: bool) -> list[Call]:
        return [Call(f"/sleep?level={1 if keep_weights else 2}")]

    def wake(self) -> list[Call]:
        return [Call("/wake_up")]

    def begin_update(self, asleep: bool) -> list[Call]:
        waking = [Call("/wake_up?tags=weights")] if asleep else []
        return [*waking, Call("/start_weight_update")]

    def load_bucket(self, tickets: Sequence[Ticket]) -> list[Call]:
        return [Call("/update_weights", {"update_info": [{"ticket": ticket} for ticket in tickets]})]

    def finish_update(self, version: str, asleep: bool) -> list[Call]:
        finish = Call("/finish_weight_update", {"weight_version": version})
        resets = [Call(f"/reset_{name}_cache") for name in ("prefix", "encoder", "mm")]
        return [finish, *(self.wake() if asleep else []), *resets]
