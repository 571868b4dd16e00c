"""This module runs a job's data through the pipeline into token files, and counts what they hold."""

import gc
import logging
from collections import Counter
from collections.abc import Callable

from lorakeet.errors import Failure, Reason
from lorakeet.job import Spec
from lorakeet.method import Kto
from lorakeet.status import DataCounts
from lorakeet_trainer.data.image_pack import ImagePack
from lorakeet_trainer.data.pipeline import Pipeline
from lorakeet_trainer.data.token_files import TokenWriter
from lorakeet_trainer.data.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_MOST_LOPSIDED = 4 / 3  # The authors of KTO keep the weighted classes within this ratio.


def write_tokens(
    spec: Spec, pipeline: Pipeline, vocabulary: Vocabulary, notify: Callable[[str, str], None], pack: ImagePack
) -> tuple[DataCounts, list[TokenWriter]]:
    """Writes the training tokens and the held-out ones beside the pack, and warns if nothing teaches a stop."""
    train = TokenWriter(pack.path.parent, "train", pack)
    held_out = TokenWriter(pack.path.parent, "eval", pack)
    writers = [train, held_out]
    last_targets = set()
    verdicts: Counter[bool] = Counter()
    gc.freeze()  # Otherwise each full collection would walk all of torch's and transformers' objects.
    try:
        for held, tokens in pipeline.examples():
            writers[held].add(tokens)
            last_targets.add(tokens.ids[tokens.mask.rfind(1)])
            if spec.kto and tokens.fields and not held:
                verdicts[tokens.fields["desirable"]] += 1
    finally:
        gc.unfreeze()
    for writer in writers:
        writer.flush()
    if not train.examples:
        raise Failure(Reason.INVALID_DATASET, "evaluation.fraction leaves no row to train on; lower it, or add rows")
    if not spec.grpo and (message := _stop_problem(spec, vocabulary, last_targets)):
        notify("EosNotTrained", message)
    if spec.kto and (message := _balance_problem(spec.kto, verdicts[True], verdicts[False])):
        notify("LopsidedClasses", message)
    data = DataCounts(
        examples=train.examples,
        tokens=train.tokens,
        target_tokens=train.targets,
        truncated=pipeline.truncated,
        skipped=pipeline.skipped.total(),
        eval_examples=held_out.examples or None,
        images=pack.count or None,
    )
    targets = "" if spec.grpo else f", of which {data.target_tokens:,} are targets"
    targets += f"; {pack.count:,} different images" * bool(pack.count)
    log.info("%s", f"{data.examples:,} {'prompts' if spec.grpo else 'examples'} with {data.tokens:,} tokens{targets}")
    return data, writers


def _stop_problem(spec: Spec, vocabulary: Vocabulary, last_targets: set[int]) -> str | None:
    if spec.tokenizer.eos_token and vocabulary.eos_id not in last_targets:
        fix = "a chat template decides what ends an answer, so set tokenizer.chatTemplate, or `chat: never`"
        return f"no answer ends with tokenizer.eosToken; {fix}"
    if last_targets.isdisjoint(vocabulary.stop_ids()):
        fix = "end each answer with one, in the chat template or the token ids"
        return f"no example ends with a stop token, so the model will not learn to stop; {fix}"
    return None


def _balance_problem(kto: Kto, good: int, bad: int) -> str | None:
    """Returns a warning if one class, with its weight, counts for much more than the other."""
    counts = f"{good:,} answers are desirable and {bad:,} undesirable"
    if not (good and bad):
        return f"{counts}, so there is nothing to tell apart; add answers of the other kind, or check the labels"
    ratio = good * kto.desirable_weight / (bad * kto.undesirable_weight)
    if 1 / _MOST_LOPSIDED <= ratio <= _MOST_LOPSIDED:
        return None
    field, weight = ("undesirableWeight", kto.undesirable_weight * ratio)
    if ratio < 1:
        field, weight = ("desirableWeight", kto.desirable_weight / ratio)
    cause = f"{counts}, so with their weights one kind counts {max(ratio, 1 / ratio):.3g} times as much as the other"
    return f"{cause}; set method.kto.{field} to {weight:.3g}"
