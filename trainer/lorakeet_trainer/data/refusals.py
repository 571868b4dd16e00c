"""This module refuses rows with a column whose loss would make training teach the wrong thing."""

from lorakeet.base import Json
from lorakeet_trainer.data.content import medium_of
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.image_sources import IMAGE_NAMES
from lorakeet_trainer.data.media_columns import holds_media
from lorakeet_trainer.data.suggestions import chosen_answers, filter_on
from lorakeet_trainer.data.values import as_number, key_name

_PREFERENCES = (("chosen", "rejected"), ("preferredoutput", "nonpreferredoutput"))
_VERDICTS = ("ktotag", "desirable")


def _preference_columns(row: Json) -> list[str]:
    names = {key_name(name): name for name in row}
    return next(([names[name] for name in pair] for pair in _PREFERENCES if names.keys() >= set(pair)), [])


def refuse_preferences(row: Json) -> None:
    """Refuses a row with a chosen and a rejected answer."""
    if columns := _preference_columns(row):
        fix = chosen_answers(row, *columns)
        raise BadRow(
            f"the row has {columns[0]!r} and {columns[1]!r}, which is preference data; to learn from both, add to the "
            "spec `method: {dpo: {}}`; to train on the chosen answers alone, "
            + (f"add to the data set: {fix}" if fix else "save them as `messages`")
        )


def refuse_media(name: str, row: Json) -> None:
    """Refuses a column with sound, video or other media that a row's answer is about, and that is not read."""
    # A second column of images is often the first one's paths or addresses, so it is only named as unused.
    if holds_media(name, row) and key_name(name) not in IMAGE_NAMES:
        medium = medium_of(key_name(name))
        cause = f"which is {medium}, and only text and images" if medium else "and only text and image files"
        raise BadRow(f"the row has {name!r}, {cause} can be trained on; {_without(name)}")


def unseen_images(blindness: str, column: str | None, is_named: bool = False) -> BadRow:
    """Returns the error for images that the model cannot see. They are in a column, or else in the turns."""
    fix = "remove the images from the turns"
    if column:
        fix = "remove `columns.images`" if is_named else _without(column)
    return BadRow(
        f"the row has {repr(column) if column else 'an image'}, and {blindness}, so only text can be trained on; "
        f"choose a model that sees images; or {fix}"
    )


def _without(name: str) -> str:
    return (
        "if the answers do not depend on it, remove it or use a `template`; "
        f"or leave such rows out by adding to the data set: {filter_on(name, negated=True)}"
    )


def marks_bad_answer(name: str, value: object) -> bool:
    """Returns whether the column may say that the row's answer is a bad one, as data for KTO does."""
    return key_name(name) in ("label", *_VERDICTS) and as_number(value) == 0


def refuse_bad_answer(name: str, value: object, trust_label: bool) -> None:
    """Refuses an answer that is marked as bad. A `label` may also be a class, so it counts only with `trust_label`."""
    is_false = str(value).strip().lower() == "false"
    if marks_bad_answer(name, value) and (key_name(name) in _VERDICTS or (trust_label and is_false)):
        raise BadRow(
            f"`{name}: {str(value).lower()}` marks this answer as bad; to learn from bad answers too, add to the spec "
            f"`method: {{kto: {{}}}}`; or leave such rows out by adding to the data set: {filter_on(name)}"
        )
