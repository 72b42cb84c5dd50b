"""What differs between the servers: their flags, their routes and the shape of their replies."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from configs.schema import ModelConfig, MtpConfig, RolloutConfig
from configs.sections import ROLLOUT
from rollout.engines.protocol import ScoreRequest, Task
from rollout.engines.servers.plugins.lockstep_transport import Ticket
from workers.decoding.requests import Drafts, Request
from workers.media.picture import Picture
from workers.media.refs import Media
from workers.model.vision.tokens import PictureTokens
from workers.tokens.arrays import Ints
from workers.tokens.routes import ExpertSizes

PLUGINS = Path(__file__).with_name("plugins")

# Tokens per streamed chunk. Replies are streamed so that a working server can be told from a stuck one.
_STREAM_INTERVAL = 16
_BANNED_BIAS = -100.0  # The least that vLLM takes. What it leaves of a token's probability is too small for fp32.


def stream_interval(request: Request) -> int:
    return 1 if request.feed else _STREAM_INTERVAL


def biases_against(banned_ids: Sequence[int]) -> dict[str, float]:
    return dict.fromkeys(map(str, banned_ids), _BANNED_BIAS)


def image_urls(media: Media) -> list[str]:
    return [_data_url(ref.picture) for ref in media]


_data_url = functools.lru_cache(maxsize=32)(Picture.data_url)  # A group's requests come together.


@dataclass(frozen=True)
class Span:
    """One node's place in a server that spans several. The ports are on the first."""

    addresses: tuple[str, ...]
    node: int
    rendezvous_port: int
    handshake_port: int  # For vLLM's data-parallel ranks.


@dataclass(frozen=True)
class ServerSpec:
    config: RolloutConfig
    model: ModelConfig
    context_length: int
    vocabulary_size: int
    dtype: str
    device_type: str
    task: Task = "policy"
    section: str = ROLLOUT  # Where `config` was set.
    config_changes: Mapping[str, Any] = field(default_factory=dict)  # To the model's config.json. The fleet sets them.
    routes: ExpertSizes | None = None  # Set if it must record the experts that tokens go to.
    is_dequantized: bool = False  # Whether its files are quantized, and the weights that it will be sent are not.
    span: Span | None = None  # None for a server on one node.
    pictures: PictureTokens | None = None  # None if it is sent no images.
    mtp: MtpConfig = field(default_factory=MtpConfig)

    @property
    def address(self) -> str:
        """Where this node's workers listen for the server's others. Its HTTP routes stay on loopback."""
        return self.span.addresses[self.span.node] if self.span else "127.0.0.1"

    @property
    def load_format(self) -> str:
        """A policy starts from random weights: that is quick, and makes a sync that misses a tensor show at once."""
        is_synced = self.task == "policy" and not self.config.quantization
        return "dummy" if is_synced and self.config.load_format == "auto" else self.config.load_format

    @property
    def uses_draft_layers(self) -> bool:
        return self.mtp.uses_draft_layers(self.config.name)

    @property
    def draft_load_format(self) -> str:
        """The trainer does not hold the draft layers, so no sync would replace random ones."""
        return "auto" if self.load_format == "dummy" else self.load_format

    @property
    def unties_head(self) -> bool:
        """Some of SGLang's models look for a tied head on the first pipeline stage. So the last gets its own copy."""
        return self.task == "policy" and self.config.name == "sglang" and self.config.pipeline_model_parallel_size > 1


@dataclass
class Launch:
    """Flags are by name without the dashes. A flag of None is left out."""

    program: list[str]
    flags: dict[str, Any]
    environment: dict[str, str]
    python_path: list[Path] = field(default_factory=lambda: [PLUGINS])


@dataclass(frozen=True)
class Call:
    route: str
    body: Any = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Chunk:
    token_ids: list[int]
    log_probs: list[float]
    finish_reason: str | None
    weight_versions: set[str]
    kept_sets: Sequence[Sequence[int]] = ()
    routes: Ints | None = None  # The whole request's, in its last chunk.
    prompt_ids: list[int] | None = None  # As the server has expanded them, if the request has images.
    drafts: Drafts | None = None  # The whole request's, in its last chunk.


@dataclass(frozen=True)
class Scored:
    """For each of the request's last tokens, log-probs by id: of that token, and of the likeliest ones in its place."""

    log_probs: list[dict[int, float]]
    prompt_ids: list[int] | None  # As in `Chunk`.


class Dialect(Protocol):
    key_variable: str
    # Flags that the run's results or safety rest on. `engine_kwargs` may not set them.
    reserved_flags: frozenset[str]
    negation_prefix: str | None  # How a flag is turned off, if it can be.

    def devices_per_server(self, config: RolloutConfig) -> int: ...

    def launch(self, spec: ServerSpec, port: int, scratch: Path) -> Launch: ...

    def generate(self, request: Request, config: RolloutConfig, pictures: PictureTokens | None = None) -> Call: ...

    def read_chunk(self, event: dict[str, Any]) -> Chunk: ...

    def abort(self) -> list[Call]: ...

    def classify(self, ids: list[int]) -> Call: ...

    def read_logits(self, reply: Any) -> list[float]:
        """The head's raw outputs, one per label."""

    def score(self, request: ScoreRequest, pictures: PictureTokens | None) -> Call: ...

    def read_scores(self, request: ScoreRequest, reply: Any) -> Scored: ...

    def sleep(self, keep_weights: bool) -> list[Call]: ...

    def wake(self) -> list[Call]:
        """After a sleep that kept the weights."""

    def begin_update(self, asleep: bool) -> list[Call]:
        """Takes back the weights' memory only."""

    def load_bucket(self, tickets: Sequence[Ticket]) -> list[Call]:
        """One ticket per worker, in the order of their devices."""

    def finish_update(self, version: str, asleep: bool) -> list[Call]:
        """Labels the weights, takes back the rest of the memory, and clears the caches of prefixes and images."""
