"""The check's part of scoring: it finds what would fail the grading or the gate, before anything is trained."""

from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.scoring import Grader
from lorakeet_trainer.data.questions import Asked, Notify, Sample, answer_text, ask, warn_of_leaks
from lorakeet_trainer.data.suggestions import answer_column
from lorakeet_trainer.data.token_files import TokenFile
from lorakeet_trainer.model.inputs import Inputs
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.scoring.graders import Case, check_grader, expected_problem, grade, needs_expected
from lorakeet_trainer.scoring.rivals import Misfit, open_published, published_run, shares_base
from lorakeet_trainer.storage.questions import QUESTION_IMAGES, Questions
from lorakeet_trainer.storage.run_folder import RunFolder
from lorakeet_trainer.storage.store import file_digest

_MOST_TRIED_ROWS = 16


def check_graders(spec: Spec) -> None:
    """Refuses a grader that is wrong whatever the rows are."""
    for grader in [*(spec.grpo.rewards if spec.grpo else ()), *(spec.scoring.graders if spec.scoring else ())]:
        check_grader(grader)


class RewardCheck:
    """This is called with each prompt for GRPO. It refuses one that a reward cannot grade.

    Each reward is tried on the first row that has each set of columns, as its code may need one that a row lacks.
    """

    def __init__(self, spec: Spec, inputs: Inputs, notify: Notify) -> None:
        self._rewards = spec.grpo.rewards if spec.grpo else []
        self._inputs = inputs
        self._notify = notify
        self._tried: set[frozenset[str]] = set()

    def __call__(self, asked: Asked) -> None:
        columns = frozenset(name for name, value in asked.question.row.items() if value not in (None, ""))
        is_new = columns not in self._tried and len(self._tried) < _MOST_TRIED_ROWS
        if is_new:
            self._tried.add(columns)
        for reward in self._rewards:
            if is_new:
                _try_grader(reward, [asked], self._inputs, self._notify)
            else:
                _require_gradable(reward, asked)


def check_questions(config: RunConfig, sample: Sample, tokens: Path, notify: Notify) -> Questions:
    """Returns the questions of the sampled rows, once each grader has been tried on them."""
    scoring = config.spec.scoring
    assert scoring
    inputs = config.inputs
    asked = ask(sample.rows(), scoring, inputs.vocabulary, inputs.max_length, notify)
    warn_of_leaks(asked, TokenFile(tokens, "train", config.spec), notify)
    for grader in scoring.graders:
        _try_grader(grader, asked, inputs, notify)
    settings = inputs.source.folder / "generation_config.json"
    decoding = file_digest(settings) if settings.exists() else ""
    return Questions(plan=config.plan, questions=[one.question for one in asked], decoding=decoding)


def store_images(questions: Questions, sample: Sample, run: RunFolder) -> None:
    """Stores each of the questions' images that the run's folder does not have whole."""
    wanted = {image.sha256 for question in questions.questions for image in question.images or ()}
    images = {image.digest: image for row in sample.rows() for image in row.draft.row.images if image.digest in wanted}
    for name, image in images.items():
        if run.store.read(path := f"{QUESTION_IMAGES}/{name}") != (content := image.read()):
            run.store.write(path, content)


def _require_gradable(grader: Grader, one: Asked) -> None:
    if not (problem := expected_problem(grader, one.question.expected)):
        return
    if one.row.draft.row.unanswered and (column := answer_column(one.row.draft.columns or {})):
        problem += f"; if it is in {column!r}, name that as `completion` in the data set's columns or template"
    raise Failure(Reason.INVALID_DATASET, f"{one.row.where}: for the grader {grader.name}, {problem}")


def _try_grader(grader: Grader, asked: list[Asked], inputs: Inputs, notify: Notify) -> None:
    """Refuses a grader that cannot grade every row, and has it grade one row's own answer."""
    for one in asked:
        _require_gradable(grader, one)
    calls = [one for one in asked if one.question.may_call and (one.question.expected or "").startswith("[{")]
    one = calls[0] if calls and grader.type == "toolCall" else asked[0]
    question = one.question
    answer = answer_text(question, one.own_answer, inputs.vocabulary, inputs.vocabulary.stop_ids())
    try:
        (value,) = grade(grader, [Case(question.prompt, answer, question.expected, question.row)])
    except Failure as failure:
        raise Failure(Reason.INVALID_SPEC, f"tried on {one.row.where}, {failure.message}") from None
    if needs_expected(grader) and not value:
        cause = f"the grader {grader.name} gives 0 to the row's own answer, which is {answer[:200]!r} as it is trained"
        fix = "set `extract` to take out the part that counts, or use a grader of type python"
        notify("GraderMisfit", f"{one.row.where}: {cause}; {fix}")


def check_gate(config: RunConfig, run: RunFolder, scratch: Path, notify: Notify) -> str | None:
    """Refuses a gate whose published run could not answer fairly here. Returns its id if it is on another base."""
    spec = config.spec
    assert spec.scoring
    unbounded = {grader.name for grader in spec.scoring.graders if grader.type == "python"}
    for rule in spec.scoring.gate:
        if rule.grader not in unbounded and (most := max(rule.at_least or 0, rule.by)) > 1:
            cause = f"the gate asks {most:g} of {rule.grader}, whose scores are from 0 to 1"
            notify("GateCannotPass", f"{cause}; for {most:g} per cent, write {most / 100:g}")
    if spec.scoring.needs_published and not spec.evaluation.datasets:
        cause = "the published run may have been trained on rows that evaluation.fraction holds out today"
        notify("GateMayLeak", f"{cause}, which would favour it; set evaluation.datasets instead")
    if not (published := published_run(spec, run)):
        return None
    fingerprint = config.plan.contents["model"]
    if shares_base(published, spec, fingerprint):
        try:
            open_published(run.sibling(published.run_id), config, scratch)
            return None
        except Misfit:
            if published.inputs["model"] == fingerprint:
                raise
    notify("GateNotCompared", f"the published {published.run_id} is on another base, so `over: published` passes")
    return published.run_id
