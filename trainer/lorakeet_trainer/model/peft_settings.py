"""The table of what each setting in an `adapter_config.json` means for a job that continues from that adapter."""

from lorakeet.base import Json
from lorakeet_trainer.model.lora import doubled_patterns

# The job takes these, under the names of the spec's fields. Each comes with peft's default.
TAKEN = {"rank": ("r", 8), "alpha": ("lora_alpha", 8), "rs_lora": ("use_rslora", False), "dora": ("use_dora", False)}
# These choose the layers that peft gives an adapter.
SELECTING = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "ensure_weight_tying",
)
# Whatever these change shows in the tensors, which are compared with the job's.
_SEEN_IN_TENSORS = ("bias", "trainable_token_indices", "task_type", "use_qalora", "qalora_group_size")
# These only describe the adapter or its training, or belong to a value of `init_lora_weights`.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("runtime_config", "lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
MERGE_IT = "merge it into its base with peft's `merge_and_unload`, and use that as model.uri with no initFrom"
_AFRESH = "remove lora.initFrom to train a new adapter"
_REFUSED = {
    "rank_pattern": f"gives some layers another rank; {MERGE_IT}",
    "alpha_pattern": f"gives some layers another alpha; {MERGE_IT}",
    "lora_bias": f"adds a bias to each layer; {_AFRESH}",
    "alora_invocation_tokens": f"applies the adapter only after those tokens; {_AFRESH}",
    "layer_replication": f"rearranges the model's layers; {_AFRESH}",
    "arrow_config": f"routes among several adapters; {_AFRESH}",
    "use_bdlora": f"makes its matrices block-diagonal; {MERGE_IT}",
    "kasa_config": f"changes the base model's weights; {MERGE_IT}",
    "monteclora_config": f"samples its matrices; {MERGE_IT}",
    "velora_config": f"keeps a projection in each layer; {MERGE_IT}",
}
# With any other start, peft changes the base model's weights each time that it loads the adapter.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga")
KNOWN = {
    *(name for name, _ in TAKEN.values()),
    *SELECTING,
    *_SEEN_IN_TENSORS,
    *_WITHOUT_EFFECT,
    *_REFUSED,
    "init_lora_weights",
}


def refusal(config: Json) -> str | None:
    """Returns why no job can continue from an adapter with these settings, with the fix, or None if one can."""
    if (kind := config.get("peft_type")) != "LORA":
        return f"has peft_type {kind}, and only LORA can be continued; {_AFRESH}"
    if str(start := config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        return f"has init_lora_weights {start}, which changes the base model's weights; {MERGE_IT}"
    rank, alpha = (config.get(*TAKEN[field]) for field in ("rank", "alpha"))
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float):
        return f"has r {rank!r} and lora_alpha {alpha!r}; give both as numbers in adapter_config.json"
    doubled = doubled_patterns(rank, alpha)
    is_doubled = config.get("target_parameters") and all(config.get(name) == doubled[name] for name in doubled)
    for name, value in config.items():
        if name in _REFUSED and value and not (is_doubled and name in doubled):
            return f"sets {name}, which {_REFUSED[name]}"
        # peft switches a variant on with a flag, a list or a section.
        if name not in KNOWN and value and isinstance(value, bool | list | dict):
            fix = f"if it leaves the adapter's outputs alone, delete it from adapter_config.json, and else {MERGE_IT}"
            return f"sets {name}, which this version of Lorakeet does not know; {fix}"
    return None


def warnings_of(config: Json) -> list[str]:
    """Returns what a user should know of an adapter that can be continued."""
    start = str(config.get("init_lora_weights")).lower()
    found = [
        f"sets {name} to {value!r}, which this version of Lorakeet does not know and ignores"
        for name, value in config.items()
        if name not in KNOWN and value
    ]
    if start == "lora_ga":
        found.append("has init_lora_weights lora_ga, so model.uri must be the base as LoRA-GA left it")
    if start == "mica":
        found.append("has init_lora_weights mica, which froze its B matrices; this job trains them too")
    return found
