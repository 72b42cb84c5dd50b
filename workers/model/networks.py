"""The policy and the critic: a `transformers` model, read only at the positions that predict an action."""

from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.model.attention.interface import packed_hidden_states
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.head import OutputHead, fuses_on, outputs_of, restrict
from workers.model.lora.adapter import Adapter
from workers.model.packing import PackedBatch
from workers.model.vision.kinds import Vision
from workers.model.vision.packed import PackedPictures
from workers.model.weights.origin import ModelOrigin
from workers.model.weights.stored import PlainWeight, StoredWeight, StoredWeights
from workers.tokens.columns import CANDIDATE_LOG_PROBS, ENTROPY, LOG_PROBS, TOP_IDS, TOP_LOG_PROBS, VALUES, Column

Outputs = dict[Column[Any], Tensor]  # Each has an entry per action.


@dataclass
class Boundary:
    """The hidden states that enter and leave a pipeline stage, during a forward pass."""

    is_last: bool = True
    received: Tensor | None = None
    produced: Tensor | None = None


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel, stored: StoredWeights, fast_paths: FastPaths) -> None:
        super().__init__()
        self.model = model
        self.family = family_of(model.config)
        self.stored = stored  # Until a rank has read its part.
        self.fast_paths = fast_paths
        self.boundary = Boundary()
        self.adapter: Adapter | None = None
        self.origin = ModelOrigin(model.config)
        self.vision: Vision | None = None  # Set if it is given pictures.
        self.always_runs_tower = False  # Ranks that share the tower's weights must all gather them in each pass.

    def forward(self, batch: PackedBatch, received: Tensor | None = None) -> Outputs | Tensor:
        """On a stage before the last, the hidden states for the next."""
        self.boundary.received = received
        result = self.outputs(batch) if self.boundary.is_last else self._for_next_stage(batch)
        self.boundary.received = None
        self.boundary.produced = None
        return result

    def source_of(self, parameter: Tensor) -> StoredWeight:
        """An adapter and a critic's head are not in the model's files, and have their values already."""
        return self.stored.get(parameter) or PlainWeight(parameter.detach())

    def outputs(self, batch: PackedBatch) -> Outputs:
        raise NotImplementedError

    def _for_next_stage(self, batch: PackedBatch) -> Tensor:
        self._hidden_states(batch)
        return cast(Tensor, self.boundary.produced)

    def source_states(self, batch: PackedBatch) -> Tensor:
        return batch.sources.among(self._hidden_states(batch))

    def _hidden_states(self, batch: PackedBatch) -> Tensor:
        backbone = self.family.backbone(self.model)
        if self.fast_paths.packing:
            pictures = self._pictures_to_read(batch)
            return packed_hidden_states(
                backbone, batch.tokens, batch.positions, batch.attention, batch.recurrence, pictures
            )
        return cast(Tensor, backbone(input_ids=batch.token_rows, use_cache=False)[0].flatten(0, 1))

    def _pictures_to_read(self, batch: PackedBatch) -> PackedPictures | None:
        """Only the first stage has the tower."""
        if batch.pictures is None or self.boundary.received is not None:
            return None
        return None if batch.pictures.are_none and not self.always_runs_tower else batch.pictures


class PolicyNetwork(Network):
    def __init__(
        self,
        model: PreTrainedModel,
        stored: StoredWeights,
        fast_paths: FastPaths,
        temperature: float,
        with_entropy: bool,
    ) -> None:
        super().__init__(model, stored, fast_paths)
        self.temperature = temperature
        self.with_entropy = with_entropy

    def outputs(self, batch: PackedBatch) -> Outputs:
        if self.fast_paths.chunked_head:
            states = self.source_states(batch)
            head = OutputHead.of(self.model, self.fast_paths.fused_head and fuses_on(states.device))
            head = replace(head, banned_ids=self.vision.banned_ids if self.vision else ())
            given = head.log_probs(states, batch.targets, self.temperature, self.with_entropy, batch.kept)
        else:
            logits = batch.sources.among(self.model(input_ids=batch.token_rows, use_cache=False).logits.flatten(0, 1))
            every = restrict(logits.float() / self.temperature, batch.kept).log_softmax(-1)
            given = outputs_of(every, batch.targets, self.with_entropy)
        outputs: Outputs = {LOG_PROBS: given.log_probs[:, 0].clone()}  # FSDP warns of a view.
        if self.with_entropy:
            outputs[ENTROPY] = given.entropy
        if batch.targets.shape[1] > 1:
            outputs[CANDIDATE_LOG_PROBS] = given.log_probs[:, 1:].clone()
            outputs |= {TOP_IDS: given.top_ids, TOP_LOG_PROBS: given.top_log_probs}
        return outputs


class ValueNetwork(Network):
    def __init__(
        self, backbone: PreTrainedModel, stored: StoredWeights, fast_paths: FastPaths, score: nn.Linear
    ) -> None:
        super().__init__(backbone, stored, fast_paths)
        self.score = score

    def outputs(self, batch: PackedBatch) -> Outputs:
        # In fp32 whatever the precision: bf16 values are too coarse to subtract from one another.
        states = self.source_states(batch).float()
        return {VALUES: states @ self.score.weight[0].float() + self.score.bias.float()}
