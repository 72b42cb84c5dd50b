"""Finds that a text is far over a limit, without tokenizing all of it."""

from typing import Any

_FEWEST_TOKENS = 16_384  # Up to twice as many, a text is tokenized whole, and so its length is exact.
_SPARE_TOKENS = 1024  # Tokens near a cut may differ from those of the whole text.
_CHARACTERS_PER_TOKEN = 8  # A first guess.


def describe_length(tokens: int, limit: int) -> str:
    """For a count of tokens that may be that of an abridged text."""
    exact_up_to = 2 * _tokens_per_end(limit) - _SPARE_TOKENS
    return str(tokens) if tokens <= exact_up_to else f"more than {exact_up_to}"


def abridged(text: str, tokenizer: Any, limit: int) -> str:
    """The text without most of its middle, if each end alone is over the limit. Any truncation keeps the same ids."""
    wanted = _tokens_per_end(limit)
    size = wanted * _CHARACTERS_PER_TOKEN
    while 2 * size < len(text):
        ends = (text[:size], text[-size:])
        if all(_count_tokens(end, tokenizer) >= wanted for end in ends):
            return "".join(ends)
        size *= 2
    return text


def is_far_over(text: str, tokenizer: Any, limit: int) -> bool:
    return len(abridged(text, tokenizer, limit)) < len(text)


def _count_tokens(text: str, tokenizer: Any) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _tokens_per_end(limit: int) -> int:
    return max(limit + _SPARE_TOKENS, _FEWEST_TOKENS)
