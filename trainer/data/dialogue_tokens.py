"""Tokenizes the dialogues of supervised training, and drops, cuts or refuses the ones that are too long."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from configs.errors import LockstepError, first_few
from configs.sections import MULTI_TURN
from rollout.agents.demonstrations import Demonstrator
from rollout.agents.turns import TemplateError
from rollout.long_text import describe_length
from rollout.prompts import PromptRenderer, Row, Schemas
from rollout.trajectory import Trajectory
from trainer.data.dialogues import Dialogue
from trainer.data.problems import BadRows
from trainer.data.rows import Fitted
from workers.media.refs import PlaceholderError

logger = logging.getLogger("lockstep")

_NAMED = 3


@dataclass(frozen=True)
class DialogueTokenizer:
    renderer: PromptRenderer  # Its limit is on a whole dialogue.
    stop_ids: Collection[int]
    call_format: str
    tools_of: Callable[[Row], Schemas]  # For a row without its own.
    drops_overlong: bool

    def fit(self, rows: Sequence[Row], key: str) -> Fitted:
        """Each row that stays has its trajectory."""
        limit = self.renderer.format.max_length
        problems = BadRows(key)
        usable: list[Row] = []
        lengths = []
        overlong = []
        for row in rows:
            assert isinstance(row, Dialogue)
            try:
                trajectory = self._whole(row)
                lengths.append(len(trajectory.ids))
                if lengths[-1] > limit:
                    overlong.append(row.origin)
                    if self.drops_overlong:
                        continue
                    trajectory = self._cut(row, trajectory)
                if any(trajectory.loss_mask):
                    usable.append(dataclasses.replace(row, trajectory=trajectory.compacted(), recorded=None))
            except (TemplateError, PlaceholderError) as error:
                problems.add(row.file, f"{row.origin}: {error}")
            except LockstepError as error:
                problems.add(row.file, str(error))
        problems.raise_any()
        if rows and not usable:
            raise LockstepError(f"{key}: no dialogue has a reply within {limit} tokens. Raise data.max_length.")
        self._report(key, len(rows), len(usable), overlong)
        self._warn_of_unlisted_tools(rows, key)
        return Fitted(usable, np.array(lengths, np.int64))

    def _whole(self, row: Dialogue) -> Trajectory:
        trajectory = self._as_recorded(row)
        if trajectory is None:
            renderer = self.renderer.with_template_kwargs(row.template_kwargs)
            tools = self._tools(row)
            prompt = dataclasses.replace(row, messages=row.messages[: row.first_reply])
            [prompt_ids] = renderer.whole_ids_of([(prompt, tools)], abridge=True)
            demonstrator = Demonstrator(renderer, self.stop_ids, tools, self.call_format, renderer.format.max_length)
            trajectory = demonstrator.trajectory(prompt_ids, row.messages[row.first_reply :])
        prompt_format = self.renderer.format
        if max(trajectory.response_ids) >= prompt_format.vocabulary_size:
            raise TemplateError(f"it has a token beyond the model's {prompt_format.vocabulary_size} embeddings.")
        last_reply = max(place for place, message in enumerate(row.messages) if message["role"] == "assistant")
        pictures = dataclasses.replace(row, messages=row.messages[:last_reply]).pictures
        return dataclasses.replace(trajectory, media=prompt_format.locate(trajectory.ids, pictures))

    def _tools(self, row: Dialogue) -> Schemas:
        return self.tools_of(row) if row.tools is None else row.tools

    def _as_recorded(self, row: Dialogue) -> Trajectory | None:
        """A dump's own tokens, unless they are of a model with another vocabulary or other ends."""
        if row.recorded is None:
            return None
        trajectory = row.recorded.trajectory
        ids = trajectory.ids
        if min(ids) < 0 or max(ids) >= self.renderer.format.vocabulary_size or ids[-1] not in self.stop_ids:
            return None
        parts = [list(trajectory.prompt_ids), list(trajectory.response_ids)]
        texts = [self.renderer.tokenizer.decode(part, skip_special_tokens=True) for part in parts]
        return trajectory if texts == [row.recorded.prompt, row.recorded.response] else None

    def _cut(self, row: Dialogue, trajectory: Trajectory) -> Trajectory:
        prompt_format = self.renderer.format
        limit = prompt_format.max_length
        ids = trajectory.ids
        if prompt_format.truncation == "error" or trajectory.media:
            way = "One with images is never cut" if trajectory.media else "Or choose a data.truncation"
            raise LockstepError(
                f"{row.origin}: the dialogue has {describe_length(len(ids), limit)} tokens, and the limit is {limit}. "
                f"Raise data.max_length, or set data.filter_overlong_prompts=true. {way}."
            )
        head = {"left": 0, "right": limit, "middle": limit // 2}[prompt_format.truncation]
        kept = [*range(head), *range(len(ids) - (limit - head), len(ids))]
        mask = [0] * len(trajectory.prompt_ids) + trajectory.loss_mask
        # The first token is predicted from nothing, and so is always of the prompt.
        start = max(sum(place < len(trajectory.prompt_ids) for place in kept), 1)
        prompt, response = kept[:start], kept[start:]
        return Trajectory([ids[at] for at in prompt], [ids[at] for at in response], [mask[at] for at in response])

    def _report(self, key: str, count: int, usable: int, overlong: Sequence[str]) -> None:
        if not overlong:
            return
        prompt_format = self.renderer.format
        action = "dropped" if self.drops_overlong else f"truncated ({prompt_format.truncation})"
        emptied = 0 if self.drops_overlong else count - usable
        logger.warning(
            f"{key}: {action} {len(overlong)} of {count} dialogues over {prompt_format.max_length} tokens: "
            f"{first_few(overlong, _NAMED)}"
            + (f". That left {emptied} without a token to learn, and they are dropped." if emptied else "")
        )

    def _warn_of_unlisted_tools(self, rows: Sequence[Row], key: str) -> None:
        unlisted = []
        for row in rows:
            assert isinstance(row, Dialogue)
            has_calls = any(message.get("tool_calls") for message in row.messages)
            if has_calls and row.tools is None and not self.tools_of(row) and not self._as_recorded(row):
                unlisted.append(row.origin)
        if unlisted:
            logger.warning(
                f"{key}: {len(unlisted):,} dialogue(s) call tools that they do not list, first {unlisted[0]}. "
                f"Give them a column of tools, or set {MULTI_TURN} as for the rollouts."
            )
