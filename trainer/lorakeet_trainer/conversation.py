"""A finished run, loaded as anyone would load it, and asked in the form that it was trained on."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from lorakeet.base import Json
from lorakeet.data import Dataset
from lorakeet.errors import Failure, Reason
from lorakeet.job import FineTuneJob
from lorakeet.manifest import parse_job
from lorakeet.uris import join_uri
from lorakeet_trainer.compat import peft
from lorakeet_trainer.data.encode import Encoder
from lorakeet_trainer.data.errors import BadRow
from lorakeet_trainer.data.parsed_row import ParsedRow
from lorakeet_trainer.device import device_of_rank
from lorakeet_trainer.model.inputs import Inputs, open_inputs
from lorakeet_trainer.model.quantized_checkpoint import QuantizedCheckpoint
from lorakeet_trainer.model.skeleton import BUILT_IN_KERNELS, auto_class, max_positions
from lorakeet_trainer.storage.run_folder import Result, RunFolder
from lorakeet_trainer.storage.store import Store


def find_run(job: FineTuneJob, run_id: str | None) -> tuple[RunFolder, Result]:
    """Returns the finished run that is named, or else the job's latest."""
    output = job.spec.output.uri
    if not run_id:
        latest = json.loads(Store(output, Reason.MODEL_NOT_FOUND).read("latest.json") or "{}").get("runId", "")
        if not re.fullmatch(rf"{re.escape(job.metadata.name)}-[0-9a-f]{{8}}", latest):
            other = f"; the latest run there is {latest}, so name yours with --run" if latest else "; run it first"
            raise Failure(Reason.MODEL_NOT_FOUND, f"found no finished run of {job.metadata.name} in {output}{other}")
        run_id = latest
    run = RunFolder(output, run_id)
    if not (result := run.result()):
        if run.store.exists("run.json"):
            problem = f"the adapter of {run.store.uri} is damaged or was edited"
            raise Failure(Reason.MODEL_NOT_FOUND, f"{problem}; `lorakeet run` names the file and mends it")
        raise Failure(Reason.MODEL_NOT_FOUND, f"there is no finished run at {join_uri(output, run_id)}")
    return run, result


class Conversation:
    def __init__(self, job: FineTuneJob, run: RunFolder, result: Result, system: str | None, scratch: Path) -> None:
        # The recipe is the run's own, since the manifest may have been edited. Only the manifest can trust code.
        recorded = {name: result.spec[name] for name in ("model", "tokenizer", "datasets", "output")}
        trusted = job.spec.model.trust_remote_code
        recorded["model"] = recorded["model"] | {"trustRemoteCode": trusted}
        if result.inputs.get("modelCommit") is None and not job.spec.model.uri.startswith("hf://"):
            recorded["model"]["uri"] = job.spec.model.uri  # It may have moved.
        spec = parse_job(job.dump(exclude={"spec"}) | {"spec": recorded}).spec
        inputs = open_inputs(spec, scratch, result.inputs.get("modelCommit"))
        if inputs.source.fingerprint() != result.inputs["model"]:
            raise Failure(Reason.MODEL_NOT_FOUND, f"{run.run_id} was trained on another model than {spec.model.uri}")
        inputs.pin(result.inputs)
        inputs.source.fetch(inputs.source.weight_files())
        adapter = run.fetch_adapter(scratch)
        self._tokenizer = inputs.vocabulary.tokenizer
        self._stops = transformers.GenerationConfig.from_pretrained(adapter).eos_token_id
        self._limit = max_positions(inputs.config)

        first = spec.datasets[0]
        dataset = Dataset.model_validate(first.dump(include={"uri", "chat", "response_marker"}))
        self._encoder = Encoder(inputs.vocabulary, dataset, lambda *_: None)
        self._marker = first.response_marker
        self._kind: Any = result.training.row_kind or ("text" if first.response_marker else "pair")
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
        if (rows := result.training.embedding_rows or 0) > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(rows, mean_resizing=False)
        self._model = peft.PeftModel.from_pretrained(base, adapter)

    def forget(self) -> None:
        self._messages = list(self._opening)

    def prompt_ids(self, text: str) -> list[int]:
        """Returns the tokens from which the model answers, in the form that it was trained on."""
        if self._kind == "text":
            example = ParsedRow("text", text=f"{text}{self._marker}x" if self._marker else text)
        else:
            turns = [{"role": "user", "content": text}, {"role": "assistant", "content": "x"}]
            example = ParsedRow("pair" if self._kind == "tokens" else self._kind, self._messages + turns)
        try:
            draft = self._encoder.prompt(example)
        except BadRow as error:
            raise Failure(Reason.INVALID_DATASET, str(error)) from None
        return self._encoder.tokens(draft, self._encoder.tokenize([draft])[0]).ids

    def answer(self, text: str, most_tokens: int, temperature: float, show: Callable[[str], object]) -> None:
        """Calls `show` with each piece of the answer as it comes."""
        ids = torch.tensor([self.prompt_ids(text)], device=self._model.device)
        if (room := (self._limit or ids.shape[1] + most_tokens) - ids.shape[1]) < 1:
            raise Failure(Reason.INVALID_DATASET, f"that is over the model's {self._limit} tokens; shorten it, or /new")
        streamer = transformers.TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda piece, stream_end=False: show(piece)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        output = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(most_tokens, room),
            eos_token_id=self._stops,
            streamer=streamer,
            **sampling,
        )
        if self._remembers:
            said = self._tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
            self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": said}]


def _load_base(inputs: Inputs) -> Any:
    spec = inputs.spec.model
    stored = inputs.prequantization
    options: Json = BUILT_IN_KERNELS | {"use_kernels": False}
    if stored:
        # transformers would fetch kernels to run FP8 and MXFP4, and leaves out experts that bitsandbytes quantized.
        options |= _loading_options(stored.kind)
        return QuantizedCheckpoint(inputs, options["dtype"]).load(**options)
    options |= _loading_options(spec.quantization) | {"trust_remote_code": spec.trust_remote_code}
    return auto_class(inputs.config).from_pretrained(inputs.source.folder, config=inputs.config, **options)


def _loading_options(quantization: str) -> Json:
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
    quantized = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    return {"dtype": dtype, "device_map": "auto"} | quantized
