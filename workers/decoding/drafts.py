"""Guesses a response's next tokens from what followed its last ones before, in its own text or a sibling's.

A guess counts only if the response's keyed draw gives that very token, so drafts change no sample.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from workers.decoding.responses import Response

FEW_RESPONSES = 2  # With more, the rows of the drafts have cost more time than they saved.
_MATCH_LENGTHS = (5, 3)  # The longest match is the likeliest to go on alike.
_TOKEN_BYTES = array("i").itemsize


class Drafter:
    def __init__(self, length: int) -> None:
        self._length = length
        self._siblings: dict[int, list[Response]] = defaultdict(list)  # By group, the finished ones too.
        self._texts: dict[Response, bytearray] = {}

    def meet(self, responses: Sequence[Response]) -> None:
        for response in responses:
            self._siblings[response.request.group].append(response)

    def draft_for(self, response: Response) -> list[int]:
        length = min(self._length, response.room - 1)
        own = self._text_of(response)
        siblings = [each for each in self._siblings[response.request.group] if each is not response]
        texts = [own, *map(self._text_of, siblings)]
        for matched in _MATCH_LENGTHS:
            ending = own[-matched * _TOKEN_BYTES :]
            for text in texts:
                place = text.rfind(ending, 0, len(text) - _TOKEN_BYTES)
                if place >= 0 and place % _TOKEN_BYTES == 0:
                    start = place + len(ending)
                    following = array("i", text[start : start + length * _TOKEN_BYTES]).tolist()
                    # If that runs into its own end, the response is repeating itself with this period.
                    return (following * length)[:length] if text is own else following
        return []

    def _text_of(self, response: Response) -> bytearray:
        """Its prompt and its tokens, in a form that can be searched quickly."""
        prompt = response.request.prompt_ids
        if response not in self._texts:
            self._texts[response] = bytearray(array("i", prompt))
        text = self._texts[response]
        text += array("i", response.token_ids[len(text) // _TOKEN_BYTES - len(prompt) :]).tobytes()
        return text
