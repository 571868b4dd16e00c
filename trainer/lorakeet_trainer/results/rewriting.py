"""Writes a finished run's report again, with its scores and its sweep, and puts the scores in its model card."""

from pathlib import Path

from lorakeet_trainer.data.images import Image
from lorakeet_trainer.results.model_card import with_scores
from lorakeet_trainer.results.page import report_page
from lorakeet_trainer.results.thumbnails import MOST_THUMBNAILS, thumbnail
from lorakeet_trainer.storage.metrics import read_metrics
from lorakeet_trainer.storage.questions import QUESTION_IMAGES
from lorakeet_trainer.storage.run_folder import METRICS, MODEL_CARD, REPORT, Result, RunFolder
from lorakeet_trainer.storage.scores import SCORES, TRIALS, Prediction, Scores, Trials, read_predictions


def rewrite_results(run: RunFolder, result: Result, asked: RunFolder, scratch: Path) -> None:
    """`asked` is the folder with the scoring's questions, which in a sweep is not the run's."""

    def thumbnails(prediction: Prediction) -> list[str]:
        files = (
            asked.store.read(f"{QUESTION_IMAGES}/{name}") for name in prediction.get("images", ())[:MOST_THUMBNAILS]
        )
        return [thumbnail(Image.of(content)) for content in files if content]

    scores = run.read(SCORES, Scores)
    metrics = read_metrics(run.store.read(METRICS))
    page = report_page(result, metrics, scores, read_predictions(run), run.read(TRIALS, Trials), thumbnails)
    files = {REPORT: page.encode()}
    if scores and (card := run.store.read(MODEL_CARD)) is not None:
        # People edit the card, and whatever bytes they have put in it stay.
        edited = with_scores(card.decode(errors="surrogateescape"), scores)
        files[MODEL_CARD] = edited.encode(errors="surrogateescape")
    for name, content in files.items():
        (path := scratch / Path(name).name).write_bytes(content)
        run.amend(result, name, path)
