"""A tool that crops one of the dialogue's images and enlarges the part."""

from PIL import Image

from rollout.content import images_in
from rollout.tools.base import Tool, ToolResult

_SCALE = 1000  # Of coordinates, so that they hold however the model's processor has sized the image.
_LEAST_SHARE = 1 / 50  # Of the longer side that the shorter one has. Processors refuse thinner strips.


class Zoom(Tool):
    """`config.size` is the longer side of what it returns. The default is the image's own, up to 1024."""

    def call(self, left: float, top: float, right: float, bottom: float, image: int = 1) -> ToolResult:
        """Zooms in on a part of an image. Coordinates run from 0 at the top left corner to 1000 at the bottom right.

        Args:
            left: The left edge of the part.
            top: Its top edge.
            right: Its right edge.
            bottom: Its bottom edge.
            image: Which image of the conversation, counted from 1.
        """
        pictures = images_in(self.shared.messages)
        if not 1 <= image <= len(pictures):
            raise ValueError(f"there are {len(pictures)} image(s), so there is no image {image}")
        if not (0 <= left < right <= _SCALE and 0 <= top < bottom <= _SCALE):
            raise ValueError(f"the part needs 0 <= left < right <= {_SCALE} and 0 <= top < bottom <= {_SCALE}")
        whole = pictures[int(image) - 1].open()
        across, down = whole.width / _SCALE, whole.height / _SCALE
        width, height = (right - left) * across, (bottom - top) * down
        if min(width, height) < max(1, _LEAST_SHARE * max(width, height)):
            raise ValueError("the part is too small or too thin. Take a larger one")
        gain = self.config.get("size", min(max(whole.size), 1024)) / max(width, height)
        size = (max(round(width * gain), 1), max(round(height * gain), 1))
        box = (left * across, top * down, right * across, bottom * down)
        return ToolResult(
            f"This is the part of image {image}.", images=[whole.resize(size, Image.Resampling.BICUBIC, box)]
        )
