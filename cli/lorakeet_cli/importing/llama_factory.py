"""This module converts a LLaMA-Factory configuration to a spec."""

import re

from lorakeet.base import Json
from lorakeet_cli.importing import chat_templates, methods
from lorakeet_cli.importing import trainer_arguments as shared
from lorakeet_cli.importing.llama_factory_data import Catalogue
from lorakeet_cli.importing.llama_factory_method import convert_method
from lorakeet_cli.importing.locations import Locations
from lorakeet_cli.importing.notes import Fate
from lorakeet_cli.importing.refusals import require_adapter, require_objective
from lorakeet_cli.importing.rows import FROZEN_VISION, NO_MEDIA, OWN_PROCESSOR
from lorakeet_cli.importing.settings import Known, Settings

_TEMPLATES = {
    "chatml": chat_templates.CHATML,
    "llama3": chat_templates.LLAMA3,
    "default": chat_templates.HUMAN_ASSISTANT,
}
_TRACKERS = ("wandb", "mlflow", "tensorboard")
_KNOWN = (
    Known(Fate.INERT, "image_max_pixels media_dir", "no data set has images"),
    Known(Fate.LOST, "image_* crop_to_patches", OWN_PROCESSOR),
    Known(Fate.LOST, "video_* audio_* use_audio_in_video", NO_MEDIA),
    Known(Fate.LOST, "freeze_vision_tower freeze_multi_modal_projector", FROZEN_VISION, True),
    Known(
        Fate.LOST, "freeze_language_model", "to adapt only the vision tower, match it in `lora.targetPattern`", False
    ),
    Known(Fate.LOST, "pissa_*", "adapters start as in plain LoRA here"),
    Known(Fate.LOST, "*galore* *apollo* *badam* use_adam_mini use_muon", "the optimizer is AdamW here"),
    Known(Fate.LOST, "mix_strategy", "data sets are shuffled together here, each by its `weight`", "concat"),
    Known(Fate.LOST, "interleave_probs", "data sets are shuffled together here, each by its `weight`"),
    Known(Fate.LOST, "disable_shuffling", "rows are always shuffled here"),
    Known(Fate.LOST, "rope_scaling", "write the model's `rope_scaling` into `model.configOverrides`"),
    Known(Fate.LOST, "shift_attn mixture_of_depths use_llama_pro train_from_scratch", "the model is used as it is"),
    Known(Fate.LOST, "tool_format preserve_thinking", "the chat template decides this here"),
    Known(Fate.LOST, "resize_vocab", "only the rows of `tokenizer.addTokens` are added and trained here"),
    Known(Fate.LOST, "ignore_pad_token_for_loss", "padding is never trained here", True),
    Known(Fate.LOST, "compute_accuracy predict_with_generate do_predict", "set `scoring` to grade the answers"),
    Known(Fate.LOST, "eval_on_each_dataset", "there is one evaluation loss here, over all data sets"),
    Known(Fate.LOST, "data_seed", "`training.seed` seeds the data order too"),
    *shared.KNOWN,
    Known(
        Fate.INERT,
        "flash_attn use_unsloth* use_v1_kernels preprocessing_* overwrite_cache cache_dir tokenized_path buffer_size"
        " data_shared_file_system use_fast_tokenizer use_kv_cache use_cache",
        "speed",
    ),
    Known(
        Fate.INERT,
        "disable_gradient_checkpointing use_reentrant_gc offload_folder quantization_device_map upcast_* use_kt kt_*",
        "Lorakeet plans devices and memory itself",
    ),
    Known(Fate.INERT, "plot_loss print_param_status run_name", "logging"),
    Known(
        Fate.INERT, "quantization_method quantization_type double_quantization", "no 4-bit quantization is asked for"
    ),
    Known(Fate.INERT, "pref_* dpo_* kto_* ppo_* simpo_* ld_alpha ref_model* reward_model*", "for another stage"),
    Known(Fate.INERT, "do_eval hub_model_id", "Lorakeet has its own way to store, resume and evaluate a run"),
)


def convert(config: Settings, locations: Locations, gpus: int) -> Json:
    """Returns the spec, and notes what became of each setting."""
    stage = config.text("stage") or "sft"
    method = stage if stage in ("dpo", "kto") else None
    if not method:
        require_objective(config, "stage", stage)
    require_adapter(config, "finetuning_type", config.text("finetuning_type") or "lora")
    trains = config.flag("do_train")
    if trains is False or (not trains and any(map(config.peek, ("do_predict", "do_eval", "export_dir")))):
        raise config.wrong("do_train", "is not true, so this file trains nothing; import the one that does")
    if not config.peek("dataset"):
        raise config.wrong("dataset", "is not set, so there is nothing to train on; add it")
    plain_text = stage == "pt"
    objective = convert_method(config, method) if method else None
    catalogue = Catalogue(config, locations, stage)
    datasets = catalogue.datasets("dataset")
    tests = catalogue.datasets("eval_dataset")
    if tests:
        config.note_if_set(Fate.INERT, "val_size", "eval_dataset takes its place")
    held_out = {"datasets": tests} if tests else shared.hold_out(config, "val_size")
    tokenizer = _tokenizer(config)
    if plain_text:
        config.note_if_set(Fate.INERT, "template default_system train_on_prompt mask_history", "for another stage")
    else:
        template, chat = _chat_template(config)
        tokenizer |= template
        targets = _targets(config, method)
        for dataset in (*datasets, *tests):
            dataset |= {"chat": chat, "trainOn": targets}
    gpus = shared.gpus_of(config, gpus, {"ray_num_workers": config.whole("ray_num_workers") or 1})
    training = _training(config, gpus, plain_text, method)
    spec = {
        "model": _model(config, locations),
        "tokenizer": tokenizer,
        "datasets": datasets,
        "evaluation": shared.evaluation(config, held_out, "early_stopping_steps", training),
        "method": objective,
        "lora": _lora(config, locations, method),
        "training": training,
        "resources": shared.resources(gpus),
        "checkpoint": shared.checkpoint(config, training),
        "tracking": {"logEverySteps": shared.log_interval(config, training)} | _trackers(config),
        "output": {"uri": locations.output(config, "output_dir"), "publish": _publication(config)},
    }
    config.finish(_KNOWN)
    return spec


def _training(config: Settings, gpus: int, plain_text: bool, method: str | None) -> Json:
    defaults = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    factors = {key: config.or_default(key, config.whole(key, least=1), value) for key, value in defaults.items()}
    length = config.whole("cutoff_len", least=2) or 2048
    if not plain_text:
        why = "a longer row keeps its start here, where LLaMA-Factory shortens both its prompt and its answer"
        config.note(Fate.CHANGED, "cutoff_len", why)
    packing = config.flag("packing")
    packs = not method and (config.flag("neat_packing") or (plain_text if packing is None else packing))
    if method:
        config.note_if_set(Fate.INERT, "packing neat_packing", "for another stage")
    packed = ("neat_packing" if config.peek("neat_packing") else "packing", length) if packs else None
    return (
        shared.duration(config, "num_train_epochs", 3)
        | {
            "batchSize": shared.batch_size(config, factors, gpus, packed),
            "maxLength": length,
            "learningRate": config.or_default("learning_rate", config.number("learning_rate"), 5e-5),
        }
        | shared.schedule(config, "lr_scheduler_type", "linear", 0)
        | shared.optimization(config, "optim")
    )


def _model(config: Settings, locations: Locations) -> Json:
    key = "model_name_or_path"
    uri = locations.local_or_hub(config, key, config.text(key) or "")
    if re.search(r"(?i)(\b|_)(gptq|awq|aqlm)(\b|_)", uri.rstrip("/").rpartition("/")[2]):
        config.note(Fate.BLOCKING, key, shared.UNREADABLE_WEIGHTS)
    bf16, pure_bf16, fp16 = map(config.flag, ("bf16", "pure_bf16", "fp16"))
    if pure_bf16:
        config.note(Fate.CHANGED, "pure_bf16", "the model is bfloat16, and the adapters stay float32")
    return (
        {"uri": uri, "revision": config.text("model_revision") if uri.startswith("hf://") else None}
        | _quantization(config)
        | {
            "dtype": "bfloat16" if bf16 or pure_bf16 else "float16" if fp16 else None,
            "trustRemoteCode": config.flag("trust_remote_code") or None,
        }
    )


def _quantization(config: Settings) -> Json:
    # LLaMA-Factory's web page writes `none` where there is no quantization.
    if config.take("quantization_bit") == "none" or not (bits := config.whole("quantization_bit")):
        return {}
    name = "nf4" if bits <= 4 else "int8"
    if bits not in (4, 8):
        config.note(Fate.CHANGED, "quantization_bit", f"Lorakeet has 4 and 8 bits, so the manifest has {name}")
    if config.text("quantization_method") not in (None, "bnb", "bitsandbytes"):
        config.note(Fate.CHANGED, "quantization_method", f"bitsandbytes' {name} stands in for it")
    if name == "int8":
        return {"quantization": name}
    if config.text("quantization_type") not in (None, "nf4"):
        config.note(Fate.CHANGED, "quantization_type", "4-bit weights are nf4 here")
    return {"quantization": name, "doubleQuantization": config.flag("double_quantization")}


def _tokenizer(config: Settings) -> Json:
    keys = ("add_tokens", "add_special_tokens", "new_special_tokens")
    added = [token for key in keys for token in config.texts(key, commas=True)]
    why = "they are added as ordinary tokens, whose embedding rows are trained"
    config.note_if_set(Fate.CHANGED, " ".join(keys[1:]), why)
    return {"addTokens": list(dict.fromkeys(added))}


def _chat_template(config: Settings) -> tuple[Json, str | None]:
    """Returns the tokenizer's fields for the template, and each data set's `chat`."""
    name = config.text("template")
    thinking = config.flag("enable_thinking")
    fields: Json = {"chatTemplateArgs": {} if thinking is not False else {"enable_thinking": False}}
    if not name:
        return fields, None
    if name == "empty":
        config.note(Fate.CHANGED, "template", "prompt and answer are joined as they are, and get an end token here")
        return fields, "never"
    fields["chatTemplate"] = chat_templates.by_name(config, "template", name, _TEMPLATES)
    fields["eosToken"] = "<|im_end|>" if name == "chatml" else None
    # With `always`, a model without a template is refused, and not trained on bare text.
    return fields, "always"


def _targets(config: Settings, method: str | None) -> str | None:
    if method:
        config.note_if_set(Fate.INERT, "train_on_prompt mask_history", "for another stage")
        # A verdict is on the last turn alone there, even where a tool call comes before it.
        return "lastResponse" if method == "kto" else None
    everything = config.flag("train_on_prompt")
    last = config.flag("mask_history")
    if everything and last:
        raise config.wrong("train_on_prompt", "and mask_history are both true; switch one of them off")
    return "all" if everything else "lastResponse" if last else None


def _lora(config: Settings, locations: Locations, method: str | None) -> Json:
    dropout = methods.dropout(config, method)
    adapters = config.texts("adapter_name_or_path", commas=True)
    afresh = config.flag("create_new_adapter")
    if len(adapters) > (0 if afresh else 1):
        why = "earlier adapters are merged into the model there; merge them, and name the result as `model.uri`"
        config.note(Fate.BLOCKING, "adapter_name_or_path", why)
    if adapters and not afresh:
        keys = "lora_rank lora_alpha lora_target additional_target use_dora use_rslora"
        config.note_if_set(Fate.INERT, keys, "the adapter to continue has its own")
        uri = locations.local_or_hub(config, "adapter_name_or_path", adapters[-1])
        return {"initFrom": {"uri": uri}, "dropout": dropout}
    rank = config.or_default("lora_rank", config.whole("lora_rank", least=1), 8)
    names = config.texts("lora_target", commas=True)
    return {
        "rank": rank,
        "alpha": config.or_default("lora_alpha", config.number("lora_alpha") or None, 2 * rank),
        "dropout": dropout,
        "targetModules": ["all-linear"] if names in ([], ["all"]) else names,
        "modulesToSave": config.texts("additional_target", commas=True),
        "rsLora": config.flag("use_rslora") or None,
        "dora": config.flag("use_dora") or None,
    }


def _trackers(config: Settings) -> Json:
    names = set(config.texts("report_to", commas=True)) - {"none"}
    if names - set(_TRACKERS):
        config.note(Fate.LOST, "report_to", "only wandb, mlflow and tensorboard are taken, each by its own name")
    return {
        name: {} if name == "tensorboard" else {"runName": config.text("run_name")}
        for name in _TRACKERS
        if name in names
    }


def _publication(config: Settings) -> list[Json]:
    if not config.flag("push_to_hub"):
        return []
    if not config.peek("hub_model_id"):
        config.note(Fate.LOST, "push_to_hub", "`output.publish` needs the form hf://owner/name")
    return shared.publication(config)
