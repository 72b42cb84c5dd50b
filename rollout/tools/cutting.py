"""Cuts tools' results: to the user's limit in characters, or to the tokens that a session has left."""

from collections.abc import Callable, Sequence

# Text that is longer than this for each free token is taken not to fit, and is never tokenized whole.
_MAX_CHARACTERS_PER_TOKEN = 32


def shortened(text: str, limit: int | None, side: str) -> str:
    if limit is None or len(text) <= limit:
        return text
    if side == "left":
        return "(truncated)..." + text[-limit:]
    if side == "right":
        return text[:limit] + "...(truncated)"
    half = limit // 2
    return text[:half] + "...(truncated)..." + text[len(text) - half :]


def fitted(texts: Sequence[str], room: int, side: str, tokens_of: Callable[[Sequence[str]], int]) -> list[str]:
    """Whole, if a reply can follow them. Otherwise the longest are cut, so that the reply has half of the room.

    `tokens_of` counts the texts as messages. If no cut helps they stay whole, and the session ends for lack of room.
    """
    most_tokens = sum(len(text.encode()) for text in texts)  # A token has at least a byte.
    if most_tokens <= room // 2:
        return list(texts)
    longest = max(map(len, texts))
    limit = min(longest, _MAX_CHARACTERS_PER_TOKEN * room)
    if limit == longest and tokens_of(texts) < room:
        return list(texts)
    framing = tokens_of([""] * len(texts))
    allowed = (room - framing) // 2
    while limit > 0 and allowed > 0:
        cut = [shortened(text, limit, side) for text in texts]
        tokens = tokens_of(cut) - framing
        if tokens <= allowed:
            return cut
        limit = limit * allowed // tokens
    return list(texts)
