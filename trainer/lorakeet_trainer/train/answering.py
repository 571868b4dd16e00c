"""Has stored adapters and the base answer the scoring's questions, on the model that is loaded."""

import json
import math
import tempfile
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from pathlib import Path

from lorakeet.errors import Failure, Reason
from lorakeet.memory import activation_bytes
from lorakeet.uris import without_query
from lorakeet_trainer.data.images import Image, Region
from lorakeet_trainer.data.questions import answer_text
from lorakeet_trainer.data.sequence import Placed, Sequence, as_prompt
from lorakeet_trainer.model.adapter import Adapter
from lorakeet_trainer.model.lora import MAIN_ADAPTER
from lorakeet_trainer.model.policy import Policy
from lorakeet_trainer.model.run_config import RunConfig
from lorakeet_trainer.model.skeleton import max_positions
from lorakeet_trainer.process.reporter import Reporter
from lorakeet_trainer.process.world import World
from lorakeet_trainer.scoring.generation import Generator, padded_token_bytes
from lorakeet_trainer.scoring.rivals import Author, open_adapter, open_published, unanswered
from lorakeet_trainer.storage.questions import Answers, QuestionImage, Questions
from lorakeet_trainer.storage.run_folder import RUN_AGAIN, Result, RunFolder
from lorakeet_trainer.storage.store import file_digest
from lorakeet_trainer.train.engine import Abandoned
from lorakeet_trainer.train.fitting import Fit

_SHARE_OF_FREE_MEMORY = 0.7


def shared_questions(run: RunFolder, world: World) -> Questions:
    """Returns the first rank's reading of the questions, which a new check may replace at any time."""
    return Questions.model_validate_json(world.share(Questions.of(run).to_bytes() if world.rank == 0 else b""))


@dataclass(frozen=True)
class Answering:
    """Every rank makes the same calls. Each raises `Abandoned` if a stop is requested before it is done."""

    config: RunConfig
    fit: Fit
    policy: Policy
    questions: Questions
    world: World
    reporter: Reporter
    scratch: Path
    folder: RunFolder
    """The check has stored the questions' images here."""

    def answer_all(self, run: RunFolder) -> None:
        """Stores the answers that a committed run still lacks. It removes the policy's adapters."""
        missing = []
        if self.world.rank == 0:
            result = run.read("run.json", Result)
            assert result
            missing = list(map(astuple, unanswered(self.config.spec, run, result, self.questions)))
        for fields in json.loads(self.world.share(json.dumps(missing).encode())):
            self.answer_as(Author(*fields), run)

    def answer_as(self, author: Author, run: RunFolder) -> Answers:
        """Stores an author's answers in a run. An adapter is read from the store, so the scores are of what ships."""
        self.policy.remove_adapters()
        self.reporter.activity(f"answering {len(self.questions.questions):,} rows with {author.run_id or 'the base'}")
        answers = self.answers(self._load(run.sibling(author.run_id), run) if author.run_id else None)
        if self.world.rank == 0:
            run.store.write(self.questions.answers_file(author.key, self._new_tokens), answers.to_bytes())
        return answers

    def answers(self, adapter: Adapter | None) -> Answers:
        inputs = self.config.inputs
        stops = self.questions.plan.stop_ids
        limits = (self._new_tokens, max_positions(inputs.config) or math.inf, self._room())
        generator = Generator(self.policy, self.world, stops, *limits, self.reporter.beat)
        questions = self.questions.questions
        if (answers := generator.answers(self._prompts, adapter)) is None:
            raise Abandoned
        texts = [answer_text(one, ids, inputs.vocabulary, stops) for one, ids in zip(questions, answers, strict=True)]
        return Answers(texts=texts, cut_off=sum(ids[-1] not in stops for ids in answers), base=self._base)

    @cached_property
    def _prompts(self) -> list[Sequence]:
        @cache
        def fetched(path: str) -> Region:
            store = self.folder.store
            local = store.fetch(path, self.scratch) if store.exists(path) else None
            if not local or file_digest(local) != Path(path).name:
                raise Failure(Reason.INVALID_DATASET, f"{path} under {store.uri} is gone or damaged; {RUN_AGAIN}")
            self.reporter.beat()
            return Region(local, 0, local.stat().st_size)

        def placed(one: QuestionImage) -> Placed:
            return Placed(Image(fetched(one.path), one.sha256, one.size), one.start, one.end)

        return [as_prompt(one.ids, map(placed, one.images or ())) for one in self.questions.questions]

    def _load(self, author: RunFolder, scored: RunFolder) -> Adapter:
        with tempfile.TemporaryDirectory(dir=self.scratch) as scratch:
            opener = open_adapter if author.run_id == scored.run_id else open_published
            stored = opener(author, self.config, Path(scratch))
            rows = list(stored.with_its_rows(self.config.plan.trained_rows))
            adapter = self.policy.add_adapter(MAIN_ADAPTER, stored.lora, stored.selection(), rows)
            adapter.load_peft_tensors(stored.laid_over(adapter.peft_tensors(), rows))
        return adapter

    @property
    def _new_tokens(self) -> int:
        assert self.config.spec.scoring
        return self.config.spec.scoring.max_new_tokens

    @property
    def _base(self) -> str:
        inputs = self.config.inputs
        model = self.config.spec.model
        commit = f" at {inputs.source.commit[:12]}" if inputs.source.commit else ""
        kind = inputs.prequantization.kind if inputs.prequantization else model.quantization
        quantized = "" if kind == "none" else f", quantized to {kind}"
        return f"{without_query(model.uri)}{commit}, in {str(self.config.dtype).removeprefix('torch.')}{quantized}"

    def _room(self) -> float:
        """Returns how many tokens a batch has memory for. A CPU has what training's activations were planned with."""
        footprint = self.fit.footprint
        self.policy.device.release_cache()
        if (free := self.policy.device.free_memory()) is None:
            memory = activation_bytes(footprint, self.fit.micro_batching)
        else:
            memory = _SHARE_OF_FREE_MEMORY * free
        longest = max(len(question.ids) for question in self.questions.questions)
        return self.world.least(memory / padded_token_bytes(self.config, footprint, longest))
