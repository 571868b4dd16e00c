"""Makes the small pictures that the report holds in its own page."""

import base64
import io

from lorakeet_trainer.data.images import Image
from lorakeet_trainer.data.sequence import Sequence

MOST_THUMBNAILS = 4  # The report shows so many of a prompt's images.
_SIZE = (192, 192)


def thumbnail(image: Image) -> str:
    """Returns a data URL."""
    pixels = image.pixels()
    pixels.thumbnail(_SIZE)
    pixels.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnails_of(prompt: Sequence) -> list[str] | None:
    return [thumbnail(one.image) for one in prompt.images[:MOST_THUMBNAILS]] or None
