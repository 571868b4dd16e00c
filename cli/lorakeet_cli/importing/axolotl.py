"""This module converts an Axolotl configuration to a spec."""

import math
import re

from lorakeet.base import Json
from lorakeet.manifest import MAX_MANIFEST_BYTES
from lorakeet_cli.importing import chat_templates, methods
from lorakeet_cli.importing import trainer_arguments as shared
from lorakeet_cli.importing.axolotl_data import convert_data, finish_entries
from lorakeet_cli.importing.axolotl_method import convert_method, method_of
from lorakeet_cli.importing.locations import Locations, read_limited, without_credentials
from lorakeet_cli.importing.notes import Fate
from lorakeet_cli.importing.refusals import require_adapter, require_objective
from lorakeet_cli.importing.rows import FROZEN_VISION, LEAST_PIXELS, OWN_PROCESSOR
from lorakeet_cli.importing.settings import Known, Settings

_OBJECTIVE_SWITCHES = {
    "reward_model": "rm",
    "process_reward_model": "rm",
    "diffusion_lm": "diffusion",
    "diffusion": "diffusion",
    "kd_trainer": "distillation",
}
_TEMPLATES = {"chatml": chat_templates.CHATML, "llama3": chat_templates.LLAMA3}
_HARMLESS_PLUGINS = re.compile(r"axolotl\.integrations\.(cut_cross_entropy|liger|kernels|expert_parallel|swanlab)\.")
_KNOWN = (
    Known(Fate.BLOCKING, "gptq", shared.UNREADABLE_WEIGHTS),
    Known(Fate.LOST, "image_resize_algorithm", "images are scaled with the bicubic filter here", "bicubic"),
    Known(Fate.LOST, "image_*", OWN_PROCESSOR),
    Known(Fate.LOST, "role_boundaries", "Lorakeet finds the answers in the chat template itself"),
    Known(Fate.LOST, "relora* jagged_restart_*", "Lorakeet does not merge and restart adapters while it trains"),
    Known(Fate.LOST, "peft peft_init_lora_weights", "adapters start as in plain LoRA here"),
    Known(Fate.LOST, "peft_layers_*", "choose layers with `lora.targetPattern`"),
    Known(Fate.LOST, "lora_rank_pattern lora_alpha_pattern", "all adapters have the same rank and alpha here"),
    Known(Fate.LOST, "unfrozen_parameters", "name whole modules to train in `lora.modulesToSave`"),
    Known(Fate.LOST, "cosine_* lr_quadratic_warmup lr_div_factor", "the rate rises linearly and falls to zero here"),
    Known(Fate.LOST, "shuffle_merged_datasets", "rows are always shuffled here", True),
    Known(Fate.LOST, "curriculum_sampling", "rows are always shuffled here"),
    Known(Fate.LOST, "dataset_exact_deduplication", "Lorakeet keeps repeated rows; remove them from the data"),
    Known(Fate.LOST, "default_system_message", "give the rows a system turn or a `system` column"),
    Known(Fate.LOST, "loss_watchdog_*", "Lorakeet ends a run that diverges by its own rule"),
    Known(Fate.LOST, "tokenizer_use_mistral_common", "Lorakeet needs the model's tokenizer.json and a chat template"),
    Known(Fate.LOST, "tokenizer_config base_model_config", "the tokenizer and configuration are the model's own here"),
    Known(Fate.LOST, "do_*_eval eval_causal_lm_metrics bench_*", "set `scoring` to grade the adapter's answers"),
    Known(Fate.LOST, "wandb_mode wandb_run_id", "Lorakeet names the run itself, and reads WANDB_MODE"),
    Known(Fate.LOST, "resize_token_embeddings_to_32x", "the embeddings grow only by the added tokens here"),
    Known(Fate.LOST, "s2_attention scaling_softmax*", "attention is the model's own here"),
    Known(Fate.LOST, "qat", "Lorakeet has no quantization-aware training"),
    *shared.KNOWN,
    Known(Fate.INERT, "dpo_padding_free dpo_use_logits_to_keep precompute_ref_log_probs", "speed"),
    Known(Fate.INERT, "dpo_generate_during_eval", "logging"),
    Known(Fate.INERT, "rl_adapter_ref_model", "the reference is the same model, of which Lorakeet needs no copy"),
    Known(Fate.INERT, "rl_beta dpo_* kto_* orpo_alpha simpo_gamma cpo_alpha", "for another kind of training"),
    Known(
        Fate.INERT,
        "*_attention *attn* sdpa_varlen *_kernel *_kernels *cross_entropy* tiled_mlp* use_*moe experts_implementation"
        " autotune_* moe_* dsv4_* nf4_backend llama4_linearized_experts batch_flattening pad_to_* *sample_packing*"
        " *multipack* dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory"
        " skip_prepare_dataset deepcompile gc_*",
        "speed",
    ),
    Known(
        Fate.INERT,
        "*_offloading *_cpu_offload selective_checkpointing max_memory gpu_memory_limit lora_on_cpu use_ray"
        " expert_parallel_* qlora_sharded_model_loading experimental_skip_move_to_device embeddings_skip_upcast"
        " heads_k_stride activation_checkpointing",
        "Lorakeet plans devices and memory itself",
    ),
    Known(
        Fate.INERT,
        "model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy is_*_derived_model eot_tokens"
        " lora_fan_in_fan_out model_quantization_config* quantize_moe_experts freeze_mm_modules",
        "Lorakeet goes by the model's own files",
    ),
    Known(
        Fate.INERT,
        "auto_resume_from_checkpoints save_first_step strict",
        "Lorakeet has its own way to store, resume and evaluate a run",
    ),
    Known(
        Fate.INERT,
        "wandb_* *mlflow_* eval_table_size eval_max_new_tokens generate_samples *generation_* gradio_*",
        "logging",
    ),
)


def convert(config: Settings, locations: Locations, gpus: int) -> Json:
    """Returns the spec, and notes what became of each setting."""
    method = method_of(config)
    _refuse_other_training(config)
    objective = convert_method(config, method) if method else None
    datasets, held_out, entries = convert_data(config, locations, method)
    images = _images(config)
    for dataset in (*datasets, *held_out.get("datasets", ())):
        dataset["images"] = images
    if config.peek("test_datasets") and held_out:
        config.note_if_set(Fate.INERT, "val_set_size", "test_datasets takes its place")
    gpus, replicas = _gpus(config, gpus)
    training = _training(config, replicas, method)
    held_out = held_out or shared.hold_out(config, "val_set_size")
    spec = {
        "model": _model(config, locations),
        "tokenizer": _tokenizer(config) | {"chatTemplate": _chat_template([*entries, config], locations)},
        "datasets": datasets,
        "evaluation": shared.evaluation(config, held_out, "early_stopping_patience", training),
        "method": objective,
        "lora": _lora(config, locations, method),
        "training": training,
        "resources": shared.resources(gpus),
        "checkpoint": shared.checkpoint(config, training),
        "tracking": {"logEverySteps": shared.log_interval(config, training)} | _trackers(config),
        "output": {"uri": locations.output(config, "output_dir"), "publish": shared.publication(config)},
    }
    if plugins := config.texts("plugins"):
        if all(map(_HARMLESS_PLUGINS.match, plugins)):
            config.note(Fate.INERT, "plugins", "speed")
        else:
            config.note(Fate.LOST, "plugins", "Lorakeet runs no plugins")
    finish_entries(entries)
    config.finish(_KNOWN)
    return spec


def _refuse_other_training(config: Settings) -> None:
    for key, objective in _OBJECTIVE_SWITCHES.items():
        if config.take(key):
            require_objective(config, key, objective)
    require_adapter(config, "adapter", config.text("adapter") or "full")


def _images(config: Settings) -> Json:
    """Returns each data set's `images`, and accounts for the other settings of a run on images."""
    if config.peek("processor_type"):
        why = "the model's own processor is used, and images' paths start at the data file's folder here"
        config.note(Fate.CHANGED, "processor_type", why)
        if config.peek("lora_target_linear") and not config.peek("freeze_mm_modules"):
            config.note(Fate.CHANGED, "lora_target_linear", FROZEN_VISION)
    options = config.section("processor_kwargs")
    caps = [options.whole("max_pixels", least=LEAST_PIXELS)]
    options.finish([Known(Fate.LOST, "*", OWN_PROCESSOR)])
    if config.peek("image_size"):
        is_list = isinstance(config.peek("image_size"), list)
        sides = config.numbers("image_size") if is_list else [config.whole("image_size", least=1) or 1] * 2
        if len(sides) != 2 or min(sides) < 1:
            raise config.wrong("image_size", "must be a number of pixels, or a list of a width and a height")
        why = "`images.maxPixels` scales larger images down to as many pixels, and neither pads nor stretches them"
        config.note(Fate.CHANGED, "image_size", why)
        caps.append(max(int(math.prod(sides)), LEAST_PIXELS))
    return {"maxPixels": min(filter(None, caps), default=None)}


def _gpus(config: Settings, given: int) -> tuple[int, int]:
    """Returns the number of GPUs, and how many of them take examples of their own."""

    def counts(*keys: str) -> dict[str, int]:
        return {key: config.whole(key) or 1 for key in keys}

    context = "context_parallel_size" if config.peek("context_parallel_size") else "sequence_parallel_degree"
    sharing = counts("tensor_parallel_size", context)
    in_file = sharing | counts("dp_shard_size", "dp_replicate_size")
    if config.peek("use_ray") and math.prod(in_file.values()) == 1:
        in_file = counts("ray_num_workers")
    gpus = shared.gpus_of(config, given, in_file)
    return gpus, gpus // math.prod(sharing.values())


def _training(config: Settings, replicas: int, method: str | None) -> Json:
    if not config.peek("batch_size"):
        keys = ("micro_batch_size", "gradient_accumulation_steps")
        factors = {key: config.or_default(key, config.whole(key, least=1), 1) for key in keys}
    elif config.peek("gradient_accumulation_steps"):
        raise config.wrong("batch_size", "and gradient_accumulation_steps are both set; remove one of them")
    else:
        factors = {"batch_size": config.whole("batch_size", least=1) or 1}
        config.note_if_set(Fate.INERT, "micro_batch_size", "batch_size takes its place")
        why = (
            "it is taken as one GPU's examples in a step. Axolotl may have used micro_batch_size instead, as "
            "gradient_accumulation_steps is 1 by default; compare `training.batchSize` with its log"
        )
        config.note(Fate.CHANGED, "batch_size", why)
    length = config.or_default("sequence_len", config.whole("sequence_len", least=2), 512)
    packed = ("sample_packing", length) if not method and config.flag("sample_packing") else None
    if (rate := config.number("learning_rate")) is None:
        raise config.wrong("learning_rate", "is not set, and Axolotl has no default for it; add it")
    schedule = shared.schedule(config, "lr_scheduler", "cosine", 0.03)
    if config.peek("warmup_steps") == 0:
        config.note_if_set(Fate.INERT, "warmup_ratio", "warmup_steps takes its place")
        schedule["warmupRatio"] = 0
    elif schedule.get("warmupSteps") == 1:  # Axolotl makes two steps of one.
        schedule["warmupSteps"] = 2
    return (
        shared.duration(config, "num_epochs", 1)
        | {"batchSize": shared.batch_size(config, factors, replicas, packed), "maxLength": length, "learningRate": rate}
        | schedule
        | shared.optimization(config, "optimizer")
    )


def _model(config: Settings, locations: Locations) -> Json:
    uri = locations.local_or_hub(config, "base_model", config.text("base_model") or "")
    model: Json = {"uri": uri}
    if uri.startswith("hf://"):
        model["revision"] = config.text("revision_of_model") or config.text("model_revision")
    for key in ("tokenizer_config", "base_model_config"):
        if config.peek(key) == config.peek("base_model"):
            config.take(key)
    four_bit = config.flag("load_in_4bit")
    eight_bit = config.flag("load_in_8bit")
    if four_bit and eight_bit:
        raise config.wrong("load_in_4bit", "and load_in_8bit are both true; switch one of them off")
    if config.peek("adapter") == "qlora" and not four_bit:
        raise config.wrong("adapter", "is qlora, which needs `load_in_4bit: true`; add that, or set `adapter: lora`")
    model["quantization"] = "nf4" if four_bit else "int8" if eight_bit else None
    options = config.section("bnb_config_kwargs")
    if four_bit:
        model["doubleQuantization"] = options.flag("bnb_4bit_use_double_quant")
    options.finish(
        [
            Known(Fate.LOST, "bnb_4bit_quant_type", "4-bit weights are nf4 here", "nf4"),
            Known(Fate.LOST, "bnb_4bit_compute_dtype", "products are in `model.dtype` here"),
            Known(Fate.INERT, "bnb_4bit_* llm_int8_has_fp16_weight", "Lorakeet plans devices and memory itself"),
        ]
    )
    return model | {
        "dtype": _dtype(config, bool(eight_bit)),
        "trustRemoteCode": config.flag("trust_remote_code") or None,
        "configOverrides": config.free_form("overrides_of_model_config") | config.free_form("model_config"),
    }


def _dtype(config: Settings, eight_bit: bool) -> str | None:
    """Returns the compute type. Axolotl's `bf16` is `auto` by default, and that gives way to `fp16`."""
    word = config.take("bf16")
    bf16 = None if word == "auto" else (word == "full" or config.flag("bf16"))
    bfloat16, fp16, float16, float32 = map(config.flag, ("bfloat16", "fp16", "float16", "float32"))
    if bf16 or bfloat16:
        return "bfloat16"
    if fp16 or (bf16 is False and (float16 or eight_bit)):
        return "float16"
    if bf16 is None and (float16 or float32):
        config.note_if_set(Fate.INERT, "float16 float32", "`bf16: auto` takes its place")
    return None if bf16 is None else "float32"


def _tokenizer(config: Settings) -> Json:
    special = config.section("special_tokens")
    added = config.texts("tokens") + special.texts("additional_special_tokens")
    why = "they are added as ordinary tokens, whose embedding rows are trained"
    special.note_if_set(Fate.CHANGED, "additional_special_tokens", why)
    tokenizer = {
        "addTokens": list(dict.fromkeys(added)),
        "padToken": special.text("pad_token"),
        "eosToken": special.text("eos_token"),
        "chatTemplateArgs": config.free_form("chat_template_kwargs"),
    }
    special.finish([Known(Fate.LOST, "bos_token unk_token", "the model's own token is kept")])
    return tokenizer


def _chat_template(owners: list[Settings], locations: Locations) -> str | None:
    """Returns the job's one chat template. A data set's own comes before that of the file."""
    keys = ("chat_template", "chat_template_jinja")
    owners = [owner for owner in owners if any(map(owner.peek, keys))]
    if not owners:
        return None
    first = owners[0]
    for other in owners[1:]:
        if [other.text(key) for key in keys] != [first.peek(key) for key in keys]:
            other.note_if_set(Fate.LOST, " ".join(keys), "a job has one chat template, which is the first data set's")
    name = first.text("chat_template") or "jinja"
    if name != "jinja":
        first.note_if_set(Fate.INERT, "chat_template_jinja", "chat_template names another")
        if name == "tokenizer_default":
            return None
        return chat_templates.by_name(first, "chat_template", name, _TEMPLATES)
    text = first.text("chat_template_jinja") or ""
    if "{" in text:
        return text
    if not text or not (file := locations.find(text)):
        raise first.wrong("chat_template_jinja", "must be a Jinja template, or the path of a file that holds one")
    try:
        return read_limited(file, MAX_MANIFEST_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise first.wrong("chat_template_jinja", "names a file that is not UTF-8 text; save it as UTF-8") from None


def _lora(config: Settings, locations: Locations, method: str | None) -> Json:
    dropout = methods.dropout(config, method)
    if method:
        why = f"Axolotl starts a new adapter under {method.upper()}; to continue this one, set `lora.initFrom`"
        config.note_if_set(Fate.LOST, "lora_model_dir", why)
    elif adapter := config.text("lora_model_dir"):
        keys = "lora_r lora_alpha lora_target_modules lora_target_linear lora_target_parameters lora_modules_to_save"
        config.note_if_set(Fate.INERT, f"{keys} peft_use_dora peft_use_rslora", "the adapter to continue has its own")
        return {"initFrom": {"uri": locations.local_or_hub(config, "lora_model_dir", adapter)}, "dropout": dropout}
    lora = {"rank": config.whole("lora_r", least=1), "alpha": config.number("lora_alpha")}
    for key in ("lora_r", "lora_alpha"):
        if config.peek(key) is None:
            config.note(Fate.CHANGED, key, "not set, and Axolotl has no default, so Lorakeet's applies")
    dora = config.flag("peft_use_dora") or None
    experts = bool(config.texts("lora_target_parameters")) or None
    if experts:
        config.note(Fate.CHANGED, "lora_target_parameters", "`lora.experts` adapts all matrices of the routed experts")
        for key, value in (("lora_dropout", dropout), ("peft_use_dora", dora)):
            if value:
                config.note(Fate.LOST, key, "peft cannot load an adapter of experts that has it")
    return (
        lora
        | {"dropout": None if experts else dropout}
        | _targets(config)
        | {
            "experts": experts,
            "modulesToSave": config.texts("lora_modules_to_save"),
            "rsLora": config.flag("peft_use_rslora") or None,
            "dora": None if experts else dora,
        }
    )


def _targets(config: Settings) -> Json:
    """Returns the modules to adapt. As in peft, a text is a regular expression and a list holds names."""
    names = config.texts("lora_target_modules")
    if config.flag("lora_target_linear") or names == ["all-linear"]:
        beyond = [name for name in names if re.fullmatch(r"[\w.]*(embed\w*|wte|lm_head)", name)]
        return {"targetModules": ["all-linear", *beyond]}
    if not names:
        config.note(Fate.CHANGED, "lora_target_modules", "not set, so all linear layers are adapted here")
    return (
        {"targetPattern": names[0]} if isinstance(config.peek("lora_target_modules"), str) else {"targetModules": names}
    )


def _trackers(config: Settings) -> Json:
    """Returns the trackers. A project's or an experiment's name switches its tracker on."""
    trackers: Json = {"tensorboard": {} if config.flag("use_tensorboard") else None}
    if config.peek("wandb_mode") == "disabled":
        config.take("wandb_mode")
    elif config.flag("use_wandb") or config.peek("wandb_project"):
        fields = {"project": "wandb_project", "entity": "wandb_entity", "runName": "wandb_name"}
        trackers["wandb"] = {field: config.text(key) for field, key in fields.items()}
    if config.flag("use_mlflow") or config.peek("mlflow_experiment_name"):
        server = config.text("mlflow_tracking_uri")
        trackers["mlflow"] = {
            "trackingUri": server and without_credentials(config, "mlflow_tracking_uri", server),
            "experiment": config.text("mlflow_experiment_name"),
            "runName": config.text("mlflow_run_name"),
        }
    return trackers
