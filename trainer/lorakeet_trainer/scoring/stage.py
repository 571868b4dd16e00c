"""The score stage picks a sweep's winner, grades the stored answers, and promotes the run if it passes the gate.

It needs no GPU and no model, and it may run again at any time.
"""

import json
import logging
from pathlib import Path
from statistics import fmean

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.reports import ScoreReport
from lorakeet.scoring import Scoring
from lorakeet.status import Score
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.results.rewriting import rewrite_results
from lorakeet_trainer.scoring.confusion import confusion_of
from lorakeet_trainer.scoring.gate import gate_failures
from lorakeet_trainer.scoring.grading import grades_of, interval
from lorakeet_trainer.scoring.rivals import Author, authors_of
from lorakeet_trainer.storage.metrics import read_metrics
from lorakeet_trainer.storage.questions import Answers, Questions
from lorakeet_trainer.storage.run_folder import LATEST, METRICS, RUN_AGAIN, Result, RunFolder
from lorakeet_trainer.storage.scores import PREDICTIONS, SCORES, TRIALS, Prediction, Scores
from lorakeet_trainer.storage.store import LONG_PATIENCE
from lorakeet_trainer.sweep.trials import StoredSweep
from lorakeet_trainer.tracking.trackers import tracked

log = logging.getLogger(__name__)


def score(spec: Spec, run_id: str, reporter: Reporter, scratch: Path) -> None:
    """Takes the id that the check gave, which for a sweep is that of its own folder."""
    checked = RunFolder(spec.output.uri, run_id, LONG_PATIENCE, spec.output.secret_ref)
    run = _winner(spec, checked, reporter) if spec.sweep else checked
    if not (result := run.result()):
        raise Failure(Reason.SCORING_FAILED, f"the adapter under {run.store.uri} is damaged or gone; {RUN_AGAIN}")
    reporter.report.progress = result.progress
    if spec.scoring:
        _apply_scoring(spec, checked, run, result, reporter, scratch)
    else:
        rewrite_results(run, result, checked, scratch)
    run.promote(result)
    reporter.report.adapter_sha256 = result.adapter_sha256


def _apply_scoring(
    spec: Spec, checked: RunFolder, run: RunFolder, result: Result, reporter: Reporter, scratch: Path
) -> None:
    """Scores the run and tells everyone. It raises a Failure unless the run may be promoted."""
    assert spec.scoring
    questions = Questions.of(checked)
    authors = authors_of(spec, run, result, questions)
    scores = _grade(spec.scoring, questions, run, authors, reporter)
    rewrite_results(run, result, checked, scratch)
    if scores.scores:
        reporter.report.scores = list(map(ScoreReport.of, scores.scores))
        _track(spec, run, result, scores.scores, reporter, scratch)
    if scores.gate_failures:
        if run.promoted() == run.run_id:
            outcome = f"{run.run_id} was promoted earlier, and stays so"
        else:
            outcome = f"{run.run_id} is stored and not promoted; loosening scoring.gate promotes it with no training"
        raise Failure(Reason.GATE_FAILED, f"{'; '.join(scores.gate_failures)}. {outcome}. See its report.html")
    if authors_of(spec, run, result, questions) != authors:
        raise _out_of_date(run)


def _out_of_date(run: RunFolder) -> Failure:
    cause = f"{run.run_id} lacks answers that its scoring needs, as when another job has changed {LATEST}"
    return Failure(Reason.SCORING_FAILED, f"{cause}; {RUN_AGAIN}, which needs no training")


def _winner(spec: Spec, folder: RunFolder, reporter: Reporter) -> RunFolder:
    """Returns the sweep's best run, and leaves the other trials' curves in it for its report."""
    assert spec.sweep
    sweep = StoredSweep.read(folder)
    if (index := sweep.winner) is None:
        raise Failure(Reason.SCORING_FAILED, f"a trial of {folder.run_id} is gone or damaged; {RUN_AGAIN}")
    reporter.report.trials = sweep.reports()
    reporter.report.run_hash = sweep.plan.trials[index].run_hash
    run = sweep.runs[index]
    run.store.write(TRIALS, sweep.curves(spec.sweep).to_bytes())
    folder.remove_working_files()
    return run


def _grade(
    scoring: Scoring, questions: Questions, run: RunFolder, authors: dict[str, Author], reporter: Reporter
) -> Scores:
    """Grades every author's answers, and stores the scores and the predictions."""
    answers: dict[str, Answers] = {}
    for role, author in authors.items():
        if not (found := run.read(questions.answers_file(author.key, scoring.max_new_tokens), Answers)):
            raise _out_of_date(run)
        answers[role] = found
    grades: dict[str, dict[str, list[float]]] = {role: {} for role in answers}
    scores = []
    for grader in scoring.graders:
        reporter.activity(f"grading {len(questions.questions):,} rows with {grader.name}")
        for role, given in answers.items():
            grades[role][grader.name] = grades_of(grader, questions, given.texts, run, reporter.beat)
        own = grades["adapter"][grader.name]
        low, high = interval(own)
        rivals = {role: fmean(grades[role][grader.name]) for role in answers if role != "adapter"}
        scores.append(Score(name=grader.name, value=fmean(own), low=low, high=high, rows=len(own), **rivals))
        log.info("%s", scores[-1])
    predictions = [
        Prediction(
            prompt=question.prompt,
            expected=question.expected,
            answer=answers["adapter"].texts[at],
            base=answers["base"].texts[at],
            scores={name: values[at] for name, values in grades["adapter"].items()},
            baseScores={name: values[at] for name, values in grades["base"].items()},
        )
        for at, question in enumerate(questions.questions)
    ]
    for prediction, question in zip(predictions, questions.questions, strict=True):
        if question.images:
            prediction["images"] = [image.sha256 for image in question.images]
    published = authors["published"].run_id if "published" in authors else None
    stored = Scores(
        scores=scores,
        base=answers["adapter"].base,
        max_new_tokens=scoring.max_new_tokens,
        cut_off={role: given.cut_off for role, given in answers.items()},
        published_run=published,
        gate_failures=gate_failures(scoring.gate, scores, published),
        confusion=confusion_of(predictions, scoring.graders),
    )
    run.store.write(PREDICTIONS, "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in predictions).encode())
    run.store.write(SCORES, stored.to_bytes())
    return stored


def _track(spec: Spec, run: RunFolder, result: Result, scores: list[Score], reporter: Reporter, scratch: Path) -> None:
    with tracked(spec, result.recipe, run, scratch, reporter.notify) as trackers:
        if trackers:
            trackers.send(read_metrics(run.store.read(METRICS)))
            trackers.send_scores(scores, result.progress.step)
            trackers.end("finished")
