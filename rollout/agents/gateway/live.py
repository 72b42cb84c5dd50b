"""A reply while it is sampled, for a request that streams."""

from collections.abc import Callable, Sequence

from rollout.agents.episode import Episode
from rollout.agents.gateway.forms import Asked, Words
from rollout.agents.gateway.holding import SettledText
from rollout.agents.gateway.thoughts import ThoughtSplitter
from rollout.tools.formats import CALL_OPENINGS


class LiveReply:
    """A `Listener`. Tokens become text only when that is asked for, so a slow client costs less and not more."""

    def __init__(self, episode: Episode, asked: Asked, on_news: Callable[[], None]) -> None:
        self._tokenizer = episode.tokenizer
        self._separates_thoughts = asked.separates_thoughts
        self._on_news = on_news
        openings = next((own for parser, own in CALL_OPENINGS if parser is episode.call_format), None)
        stop_ids = episode.generator.plan.sampling.stop_ids
        self._text = SettledText(self._tokenizer, stop_ids, asked.options.stop, openings if asked.may_call else ())
        self._splitter: ThoughtSplitter | None = None
        self._unread: list[int] = []
        self.prompt_tokens: int | None = None  # None until it has begun.

    def begin(self, prompt_ids: Sequence[int]) -> None:
        self.prompt_tokens = len(prompt_ids)
        if self._separates_thoughts:
            self._splitter = ThoughtSplitter(self._tokenizer, prompt_ids)
        self._on_news()

    def hear(self, tokens: list[int]) -> None:
        self._unread += tokens
        self._on_news()

    def settled(self) -> Words:
        """The answer's thought and text will start with these."""
        tokens, self._unread = self._unread, []
        content = self._text.after(tokens)
        return self._splitter.split(content, is_whole=False) if self._splitter else Words(text=content)
