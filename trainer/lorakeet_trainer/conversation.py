"""A finished run, loaded as anyone would load it, and asked in the form that it was trained on."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob
from lorakeet.manifest import parse_job
from lorakeet.uris import join_uri
from lorakeet_trainer.compat import peft
from lorakeet_trainer.data.encode import Encoder, Tokens
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.images import IMAGE, Image
from lorakeet_trainer.data.markers import MARKER, with_images
from lorakeet_trainer.data.parsed_row import STAND_IN, ParsedRow
from lorakeet_trainer.data.typed_row import read_typed_row
from lorakeet_trainer.device import device_of_rank
from lorakeet_trainer.model.inputs import Inputs, most_pixels, open_inputs
from lorakeet_trainer.model.quantized_checkpoint import QuantizedCheckpoint
from lorakeet_trainer.model.skeleton import BUILT_IN_KERNELS, auto_class, head_of, max_positions, name_of
from lorakeet_trainer.model.towers import vision_linears
from lorakeet_trainer.storage.run_folder import LATEST, Result, RunFolder
from lorakeet_trainer.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """A question is a row to answer, with the data set in whose form it is asked."""

    dataset: Dataset
    row: ParsedRow


def find_run(job: FineTuneJob, run_id: str | None) -> tuple[RunFolder, Result]:
    """Returns the finished run that is named, or else the job's published one."""
    output = job.spec.output.uri
    if not run_id:
        latest = _published_run(output)
        if not re.fullmatch(rf"{re.escape(job.metadata.name)}-[0-9a-f]{{8}}", latest):
            problem = f"found no published run of {job.metadata.name} in {output}"
            cause = f"the latest run there is {latest}, so" if latest else "run it first, or if it failed its gate,"
            fix = "find your run with `lorakeet runs` and name it with --run"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; {cause} {fix}")
        run_id = latest
    run = RunFolder(output, run_id)
    if not (result := run.result()):
        if run.store.exists("run.json"):
            problem = f"the adapter of {run.store.uri} is damaged or was edited"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; `lorakeet run` names the file and mends it")
        fix = "`lorakeet runs` lists the runs"
        raise Failure(Reason.MODEL_NOT_FOUND, f"there is no finished run at {join_uri(output, run_id)}; {fix}")
    return run, result


def _published_run(output: str) -> str:
    """Returns the run that `latest.json` names, or an empty text if there is no such file."""
    if (content := Store(output, Reason.MODEL_NOT_FOUND).read(LATEST)) is None:
        return ""
    try:
        return str(json.loads(content)["runId"])
    except (ValueError, LookupError, TypeError):
        fix = "find your run with `lorakeet runs` and name it with --run"
        raise Failure(Reason.MODEL_NOT_FOUND, f"{join_uri(output, LATEST)} names no run; {fix}") from None


def read_images(result: Result, files: list[str]) -> list[Image]:
    """Reads image files as the run's data sets would."""
    datasets = list(map(Dataset.model_validate, result.spec["datasets"]))
    images = []
    for file in files:
        try:
            images.append(Image.of(Path(file).expanduser().read_bytes(), most_pixels(datasets)))
        except (OSError, BadRow) as error:
            cause = f"{error.strerror}; name a local image file" if isinstance(error, OSError) else error
            raise Failure(Reason.INVALID_DATASET, f"--image {file}: {cause}") from None
    return images


def read_question(result: Result, row: Json, system: str | None, name: str, images: Sequence[Image] = ()) -> Question:
    """Reads a row as the first of the run's data sets that can read it would. `name` is the row's in messages."""
    problems = []
    for recorded in result.spec["datasets"]:
        dataset = Dataset.model_validate(recorded).model_copy(update={"uri": name})
        try:
            parsed = read_typed_row(
                dataset, row, lambda _, text: log.warning("warning: %s", text), "method" in result.spec, images
            )
        except BadRow as error:
            problems.append(str(error))
            continue
        if system and parsed.messages:
            turns = parsed.messages[parsed.messages[0]["role"] == "system" :]
            parsed = replace(parsed, messages=[{"role": "system", "content": system}, *turns])
        return Question(dataset, parsed)
    if len(set(problems)) > 1:
        problems = [f"for datasets[{index}], {problem}" for index, problem in enumerate(problems)]
    raise Failure(Reason.INVALID_DATASET, f"{name}: {'; '.join(dict.fromkeys(problems))}")


class Conversation:
    def __init__(
        self,
        job: FineTuneJob,
        run: RunFolder,
        result: Result,
        system: str | None,
        scratch: Path,
        images: Sequence[Image] = (),
    ) -> None:
        """The `images` go with the first typed line of each conversation. A run on text sees only if given any."""
        # The recipe is the run's own, since the manifest may have been edited. Only the manifest can trust code.
        recorded: Json = {
            name: result.spec.get(name) for name in ("model", "method", "tokenizer", "datasets", "output")
        }
        trusted = job.spec.model.trust_remote_code
        recorded["model"] = recorded["model"] | {"trustRemoteCode": trusted}
        if result.inputs.get("modelCommit") is None and not job.spec.model.uri.startswith("hf://"):
            recorded["model"]["uri"] = job.spec.model.uri  # It may have moved.
        spec = parse_job(job.dump(exclude={"spec"}) | {"spec": recorded}).spec
        inputs = open_inputs(spec, scratch, result.inputs.get("modelCommit"))
        if inputs.source.fingerprint() != result.inputs["model"]:
            raise Failure(Reason.MODEL_NOT_FOUND, f"{run.run_id} was trained on another model than {spec.model.uri}")
        inputs.pin(result.inputs)
        if images and (cause := inputs.vocabulary.blindness):
            raise Failure(Reason.INVALID_DATASET, f"{cause}; ask without an image")
        inputs.has_images |= bool(images)
        if images:
            inputs.vocabulary.take_image_templates()
        self._has_tower = inputs.has_images
        self._images = list(images)
        inputs.source.fetch(inputs.source.weight_files())
        adapter = run.fetch_adapter(scratch)
        self._vocabulary = inputs.vocabulary
        self._tokenizer = inputs.vocabulary.tokenizer
        self._stops = transformers.GenerationConfig.from_pretrained(adapter).eos_token_id
        self._limit = max_positions(inputs.config)

        first = spec.datasets[0]
        kind = result.training.row_kind
        if kind == "plain":  # These pairs were cut out of whole texts, which took no chat template.
            first = first.model_copy(update={"chat": "never"})
            kind = "pair"
        self._dataset = first
        self._marker = first.response_marker
        self._kind: Any = kind or ("text" if first.response_marker else "pair")
        wrapped = inputs.vocabulary.templates and first.chat != "never" and self._kind != "text"
        self._remembers = self._kind == "conversation" or wrapped
        # A template's columns cannot be told from one typed line, so the caller shows it.
        self.prompt_template = first.template and (first.template.prompt or first.template.text)
        # A system prompt that uses no column was in every row.
        fixed = first.template and first.template.system
        system = system or (fixed if fixed and not re.search(r"\{[{%#]", fixed) else None)
        self._opening: list[Json] = [{"role": "system", "content": system}] if system else []
        self.forget()

        base = _load_base(inputs)
        known = base.get_input_embeddings().num_embeddings
        if (rows := result.training.embedding_rows or 0) > known:
            base.resize_token_embeddings(rows, mean_resizing=False)
        # The base ends an answer in its own way too, and the tokens that the run added are not its to say.
        stops = [*_listed(self._stops), *_listed(base.generation_config.eos_token_id)]
        self._base_options = {"eos_token_id": stops, "suppress_tokens": list(range(known, rows)) or None}
        self._model = peft.PeftModel.from_pretrained(base, adapter)

    def forget(self) -> None:
        self._messages = list(self._opening)
        self._base_messages = list(self._opening)

    def _question(self, text: str, base: bool) -> Question:
        """Returns a typed line as a row, after what the adapter or the base has been told and has said."""
        if self._kind == "text" and not self._images:
            row = ParsedRow("text", text=f"{text}{self._marker}{STAND_IN}" if self._marker else text)
            return Question(self._dataset, row)
        earlier = self._base_messages if base else self._messages
        if self._images:
            text = text.replace(IMAGE, "")
            text = with_images(text, len(self._images)) if earlier == self._opening else text
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": STAND_IN}]
        kind: Any = "pair" if self._kind in ("tokens", "text") else self._kind
        return Question(self._dataset, ParsedRow(kind, earlier + turns, images=self._images))

    def prompt_ids(self, asked: str | Question, base: bool = False) -> list[int]:
        """Returns the tokens from which the model answers, in the form that it was trained on."""
        return self._prompt(asked, base).ids

    def _prompt(self, asked: str | Question, base: bool) -> Tokens:
        try:
            question = self._question(asked, base) if isinstance(asked, str) else asked
            dataset = Dataset.model_validate(question.dataset.dump(include={"uri", "chat", "response_marker"}))
            encoder = Encoder(self._vocabulary, dataset, lambda *_: None)
            return encoder.encode(encoder.prompt(question.row))
        except BadRow as error:
            raise Failure(Reason.INVALID_DATASET, str(error)) from None

    def _image_inputs(self, prompt: Tokens) -> Json:
        if not prompt.images:
            return {}
        if not self._has_tower:
            raise Failure(
                Reason.INVALID_DATASET, "this run is on text; give the images when the conversation is opened"
            )
        processed = self._vocabulary.processor.process([[one.image.pixels() for one in prompt.images]])
        types = {name: torch.from_numpy(np.isin([prompt.ids], ids)).long() for name, ids in processed.marked.items()}
        return dict(transformers.BatchFeature(processed.tensors | types).to(self._model.device, self._model.dtype))

    def answer(
        self,
        asked: str | Question,
        most_tokens: int,
        temperature: float,
        show: Callable[[str], object],
        base: bool = False,
    ) -> None:
        """Calls `show` with each piece of the answer as it comes. With `base`, the adapter is switched off."""
        prompt = self._prompt(asked, base)
        if isinstance(asked, str) and MARKER in asked and self._has_tower and not (prompt.images or base):
            log.warning("warning: the prompt has %s, and there is no image; give one with --image", MARKER)
        ids = torch.tensor([prompt.ids], device=self._model.device)
        if (room := (self._limit or ids.shape[1] + most_tokens) - ids.shape[1]) < 1:
            raise Failure(Reason.INVALID_DATASET, f"that is over the model's {self._limit} tokens; shorten it, or /new")
        streamer = transformers.TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda piece, stream_end=False: show(piece)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with self._model.disable_adapter() if base else nullcontext():
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(most_tokens, room),
                streamer=streamer,
                **self._image_inputs(prompt),
                **(self._base_options if base else {"eos_token_id": self._stops}),
                **sampling,
            )
        if self._remembers and isinstance(asked, str):
            said = self._tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
            history = self._base_messages if base else self._messages
            history += [self._question(asked, base).row.messages[-2], {"role": "assistant", "content": said}]


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _load_base(inputs: Inputs) -> Any:
    spec = inputs.spec.model
    stored = inputs.prequantization
    options: Json = BUILT_IN_KERNELS | {"use_kernels": False}
    if stored:
        # transformers would fetch kernels to run FP8 and MXFP4, and leaves out experts that bitsandbytes quantized.
        options |= _loading_options(inputs, stored.kind)
        return QuantizedCheckpoint(inputs, options["dtype"]).load(**options)
    options |= _loading_options(inputs, spec.quantization) | {"trust_remote_code": spec.trust_remote_code}
    return auto_class(inputs.config).from_pretrained(inputs.source.folder, config=inputs.config, **options)


def _loading_options(inputs: Inputs, quantization: str) -> Json:
    """Returns the options for `from_pretrained`. On a GPU the model is quantized as in training, so that it fits."""
    device = device_of_rank(0)
    device.set_up()
    dtype = device.choose_dtype("auto")
    if not device.has_own_memory:
        return {"dtype": dtype}
    kinds: dict[str, Json] = {
        "int8": {"load_in_8bit": True},
        "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype},
    }
    settings = kinds.get(quantization)
    if settings and inputs.has_images:
        skeleton = inputs.skeleton
        settings["llm_int8_skip_modules"] = [name_of(skeleton, head_of(skeleton)), *vision_linears(skeleton)]
    quantized = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    return {"dtype": dtype, "device_map": "auto"} | quantized
