"""Gives each reward model the context that the run's prompts and responses need, or refuses the run."""

import contextlib
import heapq
from collections.abc import Sequence

from configs.components import Component
from configs.errors import LockstepError
from reward.models.spec import RewardModelSpec
from reward.plan import RewardPlan
from reward.score import CannotScore
from rollout.content import without_images
from rollout.prompts import Message, Row
from workers.media.picture import BadImage

_MEASURED_ROWS = 32
# The model's tokenizer may need more tokens for a response than the policy's did.
_TOKENS_PER_POLICY_TOKEN = 2


def size_models(plan: RewardPlan, rows: Sequence[Row], response_length: int) -> None:
    """A model whose input the user has chosen to cut keeps its limits."""
    for component in plan.components:
        if component.model is None or component.model.config.truncation != "error":
            continue
        spec = plan.models[component.model.key]
        judge = plan.judges.get(component.key("judge"))
        response_copies = judge.response_copies if judge else 1
        response_tokens = response_length * response_copies
        row_tokens, origin = _longest_input(plan, component, spec, rows)
        spec = spec.with_room_for(row_tokens + _TOKENS_PER_POLICY_TOKEN * response_tokens)
        plan.models[spec.key] = spec
        # What a function sends is not known, and with another on_error an input that is too long is a counted failure.
        must_fit = origin and not component.is_function and plan.config.on_error == "raise"
        if must_fit and row_tokens + response_tokens > spec.input_limit:
            raise LockstepError(
                f"{origin}: {component.title} takes {spec.input_limit} tokens, but this row needs {row_tokens}, "
                f"and up to {response_tokens} more for the response. "
                "Lower data.max_prompt_length or data.max_response_length, or "
                f"use a model or a {spec.key}.rollout.max_model_len with more room. To go on as it is, set "
                f"reward.on_error=drop, or choose a cut with {spec.key}.truncation."
            )


def _longest_input(
    plan: RewardPlan, component: Component, spec: RewardModelSpec, rows: Sequence[Row]
) -> tuple[int, str]:
    """Its tokens without the response, and its row's origin. Only the longest texts are tokenized."""
    judge = plan.judges.get(component.key("judge"))

    def messages_of(row: Row) -> list[Message]:
        if judge:
            return [{"role": "user", "content": judge.prompt_without_response(row)}]
        return [*without_images(row.messages), {"role": "assistant", "content": ""}]

    def bytes_of(row: Row) -> int:
        return len(str(messages_of(row)).encode())

    def image_tokens_of(row: Row) -> int:
        with contextlib.suppress(BadImage):  # Scoring reports it.
            return sum(map(spec.pictures.tokens_of, row.pictures)) if spec.pictures else 0
        return 0

    covered = [row for row in rows if plan.covers(component, row)]
    longest = heapq.nlargest(_MEASURED_ROWS, covered, key=bytes_of)
    if spec.pictures:  # A token has about four bytes.
        longest += heapq.nlargest(_MEASURED_ROWS, covered, key=lambda row: bytes_of(row) + 4 * image_tokens_of(row))
    lengths = [(0, "")]
    for row in longest:
        with contextlib.suppress(CannotScore):  # Scoring reports it, with the real response.
            lengths.append((len(spec.encode(messages_of(row))), row.origin))
    return max(lengths)
