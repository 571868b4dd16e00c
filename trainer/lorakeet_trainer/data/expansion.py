"""This module puts the text of each image's tokens in a rendered row, and takes those tokens out again for people."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate

from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE
from lorakeet_trainer.data.markers import MARKER
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.data.sequence import Sequence
from lorakeet_trainer.data.vocabulary import Vocabulary

Span = tuple[int, int]


def expanded(
    row: ParsedRow, text: str, spans: Iterable[Span], vocabulary: Vocabulary
) -> tuple[str, list[Span], list[Span]]:
    """Returns a row's text with its images' tokens, where the spans have moved to, and the span of each image."""
    processor = vocabulary.processor
    contents = [message["content"] for message in row.messages]
    feature = None if vocabulary.image_id is None else vocabulary.backend.id_to_token(vocabulary.image_id)
    for token in filter(None, (processor.placeholder, feature)):
        if any(token in content for content in contents):
            raise BadRow(f"the text has {token!r}, the model's own token for an image, where no image is; remove it")
    # A question leaves out the turns after its answer, and so their images.
    images = row.images[: sum(content.count(IMAGE) for content in contents)]
    places = list(re.finditer(f"{IMAGE}|{re.escape(processor.placeholder)}", text))
    if len(places) != len(images) or (feature and feature != processor.placeholder and feature in text):
        cause = f"the chat template prints {processor.placeholder!r} {len(places)} times for {len(images)} images"
        raise BadRow(f"{cause}; set tokenizer.chatTemplate to one that prints it for each part of type image")
    if not images:
        return text, list(spans), []
    expansions = processor.expansions(tuple(image.size for image in images))
    growth = [0, *accumulate(len(new) - len(place[0]) for place, new in zip(places, expansions, strict=True))]

    def moved(at: int) -> int:
        return at + growth[sum(place.end() <= at for place in places)]

    each = iter(expansions)
    return (
        places[0].re.sub(lambda _: next(each), text),
        [(moved(start), moved(end)) for start, end in spans],
        [(moved(place.start()), moved(place.end())) for place in places],
    )


def head_with_images(text: str, head: Callable[[str], str]) -> str:
    """Returns what `head` keeps of a text's words, with every one of its images."""
    left = len(head(text.replace(IMAGE, "")))
    pieces = []
    for piece in text.split(IMAGE):
        pieces.append(piece[:left])
        left -= len(pieces[-1])
    return IMAGE.join(pieces)


def with_markers(sequence: Sequence, decode: Callable[[list[int]], str]) -> str:
    """Returns a sequence as text, with a marker in the place of each image's tokens."""
    edges = [0, *(edge for one in sequence.images for edge in (one.start, one.end)), len(sequence)]
    texts = (decode(sequence.ids[start:end].tolist()) for start, end in zip(edges[::2], edges[1::2], strict=True))
    return MARKER.join(texts)
