"""Counts a session's unreadable tool calls, whichever agent had its replies parsed."""

from collections.abc import Sequence
from typing import Any

from rollout.metadata import reward_extras_of, stop_reason_of


class MalformedCalls:
    def __init__(self) -> None:
        # By the identity of a reply's ids, since an agent may parse it twice. Holding them keeps that unique.
        self._counts: dict[int, tuple[Sequence[int], int]] = {}
        self._latest_in: int | None = None

    @property
    def total(self) -> int:
        return sum(count for _, count in self._counts.values())

    def note(self, reply_ids: Sequence[int], count: int, responses: int) -> None:
        """`responses` is how many replies the session has had."""
        self._counts[id(reply_ids)] = (reply_ids, count)
        if count:
            self._latest_in = responses

    def added_to(self, metadata: dict[str, Any], responses: int) -> dict[str, Any]:
        """An agent that saw no call in its last reply takes it for the answer. It was none."""
        if not self._counts:
            return metadata
        added: dict[str, Any] = {"reward_extra_info": {"malformed_calls": self.total} | reward_extras_of(metadata)}
        if self._latest_in == responses and stop_reason_of(metadata) in ("completed", "unknown"):
            added["rollout_stop_reason"] = "format_error"
        return metadata | added
