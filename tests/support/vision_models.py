"""Real vision-language architectures at a tiny size, with random weights and their real processors.

SmolVLM is missing because its processor needs the num2words package. Idefics3 is its closest relative.
"""

import copy
import json
import random
from functools import partial
from pathlib import Path

from tests.support.models import ARCHITECTURES, SHAPE, make_tokenizer

# isort: split
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, processors


def _content(image, text="part.text", string="m.content"):
    """The piece of a template that prints a message's string, or its typed parts in their order."""
    return (
        "{% if m.content is string %}{{ " + string + " }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}{{ '" + image + "' }}{% elif part.type == 'text' %}{{ " + text + " }}{% endif %}"
        "{% endfor %}{% endif %}"
    )


def _turns(turn, prompt, start=""):
    return (
        start + "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


def _chatml(content, start=""):
    return _turns("<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n", "<|im_start|>assistant\n", start)


def _headers(opening, closing, end):
    turn = opening + "{{ m.role }}" + closing + "\n\n" + _content("<|image|>") + end
    return _turns(turn, opening + "assistant" + closing + "\n\n", "{{ bos_token }}")


def _images_first(image):
    """A string has no typed parts, so this prints nothing for it."""
    return (
        "{% for part in m.content if part.type == 'image' %}" + image + "\n{% endfor %}"
        "{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    )


_TRIMMED = {"text": "part.text | trim", "string": "m.content | trim"}
_GEMMA_ROLE = "{{ 'model' if m.role == 'assistant' else m.role }}\n"
# Gemma 3 has no system turn. The system text opens the first user turn.
_GEMMA3 = _turns(
    "{% if m.role == 'system' %}<start_of_turn>user\n"
    + _content("")
    + "{{ '\n\n' }}{% else %}{% if loop.first or loop.previtem.role != 'system' %}<start_of_turn>"
    + _GEMMA_ROLE
    + "{% endif %}"
    + _content("<start_of_image>", **_TRIMMED)
    + "<end_of_turn>\n{% endif %}",
    "<start_of_turn>model\n",
    "{{ bos_token }}",
)
_GEMMA4 = _turns(
    "<|turn>" + _GEMMA_ROLE + _content("<|image|>", **_TRIMMED) + "<turn|>\n", "<|turn>model\n", "{{ bos_token }}"
)
_QWEN_CONTENT = _content("<|vision_start|><|image_pad|><|vision_end|>")
_QWEN_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe of help.<|im_end|>\n{% endif %}"
# This raises a TypeError for typed parts.
_QWEN_TEXT_ONLY = _chatml("{{ '' + m.content }}", _QWEN_SYSTEM)
# Mistral's [/INST] is the generation prompt, whether or not one is asked for.
_MISTRAL = _turns(
    "{{ {'system': '[SYSTEM_PROMPT]', 'user': '[INST]'}.get(m.role, '') }}"
    + _content("[IMG]")
    + "{{ {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]'}.get(m.role, eos_token) }}",
    "",
    "{{ bos_token }}",
)
_LLAVA = _turns(
    "{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
    + _images_first("<image>")
    + "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}",
    "ASSISTANT:",
)
_IDEFICS = _turns(
    "{{ m.role | capitalize }}:{% if m.content[0].type != 'image' %}{{ ' ' }}{% endif %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<image>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<end_of_utterance>\n",
    "Assistant:",
    "{{ bos_token }}",
)

_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOWER |= {"patch_size": 8, "image_size": 32, "initializer_range": 0.1}
_SQUARE = {"height": 32, "width": 32}
_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


def _tokenizer(specials, first="<s>", last="</s>", adds_bos=True, named=None, **roles):
    """The small tokenizer, with its tokens 0 and 1 spelled `first` and `last`."""
    plain = make_tokenizer(specials=(), bos=False).backend_tokenizer.to_str()
    backend = Tokenizer.from_str(plain.replace('"<s>"', json.dumps(first)).replace('"</s>"', json.dumps(last)))
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single=f"{first} $A", special_tokens=[(first, 0)])
    backend.add_special_tokens([*specials, *(named or {}).values()])
    roles = {"bos_token": first, "eos_token": last} | roles
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named or {}, **roles)


def _config(kind, tokenizer, text, vision, tokens, **options):
    """`tokens` maps the configuration's fields to the tokens whose ids they hold."""
    text = SHAPE | {"pad_token_id": tokenizer.pad_token_id} | text
    options |= {field: tokenizer.convert_tokens_to_ids(token) for field, token in tokens.items()}
    options |= {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))


def _gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    specials = ["<pad>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = _tokenizer(specials, "<bos>", "<eos>", named=named, pad_token="<pad>", padding_side="left")
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=_GEMMA3, image_seq_length=9)
    text = _WINDOW | {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
    vision = _TOWER | {"image_size": 48, "vision_use_head": False}
    tokens = {f"{name}_index": token for name, token in named.items()}
    config = _config("gemma3", tokenizer, text, vision, tokens, mm_tokens_per_image=9, initializer_range=0.1)
    return config, processor, "<end_of_turn>"


def _gemma4():
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    specials = ["<pad>", "<|turn>", "<turn|>", "<|video|>"]
    tokenizer = _tokenizer(specials, "<bos>", "<eos>", False, named, pad_token="<pad>", padding_side="left")
    # The processor accepts no budget below 70 tokens, and it scales every picture to fill its budget.
    sizes = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70, **sizes),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(max_soft_tokens=70, **sizes),
        chat_template=_GEMMA4,
        image_seq_length=70,
    )
    text = _WINDOW | {"use_bidirectional_attention": "vision", "global_head_dim": 32, "tie_word_embeddings": True}
    text |= {"vocab_size_per_layer_input": SHAPE["vocab_size"], "hidden_size_per_layer_input": 64}
    text |= {"final_logit_softcapping": 30.0}
    vision = _TOWER | sizes | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 160}
    del vision["image_size"]
    tokens = {f"{name}_index" if name == "eoa_token" else f"{name}_id": token for name, token in named.items()}
    tokens["video_token_id"] = "<|video|>"
    return _config("gemma4", tokenizer, text, vision, tokens, initializer_range=0.1), processor, "<turn|>"


def _qwen_tokenizer(specials, named=None):
    roles = {"bos_token": None, "pad_token": "<|endoftext|>"}
    return _tokenizer(["<|im_start|>", *specials], "<|endoftext|>", "<|im_end|>", False, named, **roles)


def _qwen(kind, text, vision):
    tokens = {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    tokens |= {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    tokenizer, early = _qwen_tokenizer(tokens.values()), kind.startswith("qwen2")
    # A token covers 16 by 16 pixels, and a picture takes 4 to 36 tokens.
    sizes = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
    videos = transformers.Qwen2VLVideoProcessor if early else transformers.Qwen3VLVideoProcessor
    processor_class = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(
        kind, "Qwen3VLProcessor"
    )
    processor = getattr(transformers, processor_class)(
        transformers.Qwen2VLImageProcessor(**copy.deepcopy(sizes)),
        tokenizer,
        videos(**sizes),
        chat_template=_chatml(_QWEN_CONTENT, _QWEN_SYSTEM if early else ""),
    )
    # A low base keeps all three axes turning quickly enough to matter in a short row.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    if not early:
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    if kind == "qwen3_5":
        rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    vision = {"depth": 2, "hidden_size": 64, "num_heads": 4, "patch_size": 8, "initializer_range": 0.1} | vision
    return _config(kind, tokenizer, text | {"rope_parameters": rope}, vision, tokens), processor, "<|endoftext|>"


def _llama4():
    specials = ["<|header_start|>", "<|header_end|>", "<|eot|>", "<|finetune_right_pad|>", "<|image|>"]
    specials += ["<|tile_x_separator|>", "<|tile_y_separator|>"]
    tokens = {"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>"}
    tokens |= {"image_token_index": "<|patch|>"}
    roles = {"eos_token": "<|eot|>", "pad_token": "<|finetune_right_pad|>"}
    tokenizer = _tokenizer([*specials, *tokens.values()], "<|begin_of_text|>", "<|end_of_text|>", **roles)
    images = transformers.Llama4ImageProcessor(size=_SQUARE, max_patches=4)
    template = _headers("<|header_start|>", "<|header_end|>", "<|eot|>")
    processor = transformers.Llama4Processor(images, tokenizer, patch_size=8, chat_template=template)
    # The pixel shuffle joins four patches, and its result must be as wide as the tower's MLP.
    vision = _TOWER | {"intermediate_size": 256}
    vision |= {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64}
    return _config("llama4", tokenizer, ARCHITECTURES["llama4"]["text"], vision, tokens), processor, "<|eot|>"


def _mistral3():
    specials = ["<pad>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    tokenizer = _tokenizer([*specials, "[IMG]", "[IMG_BREAK]", "[IMG_END]"], pad_token="<pad>")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8)
    processor = transformers.PixtralProcessor(
        images, tokenizer, patch_size=8, spatial_merge_size=2, chat_template=_MISTRAL
    )
    text = {"model_type": "mistral", "sliding_window": None}
    vision = _TOWER | {"model_type": "pixtral", "image_size": 96, "head_dim": 16}
    return _config("mistral3", tokenizer, text, vision, {"image_token_index": "[IMG]"}), processor, "</s>"


def _llava(kind):
    tokenizer = _tokenizer(["<pad>"], named={"image_token": "<image>"}, pad_token="<pad>", padding_side="left")
    if kind == "llava":
        side, tiles = 32, {}
        images_class, processor_class = transformers.CLIPImageProcessor, transformers.LlavaProcessor
    else:
        side, tiles = 24, {"image_grid_pinpoints": [[24, 48], [48, 24], [48, 48], [72, 24], [24, 72]]}
        images_class, processor_class = transformers.LlavaNextImageProcessor, transformers.LlavaNextProcessor
    processor = processor_class(
        images_class(size={"shortest_edge": side}, crop_size={"height": side, "width": side}, **tiles),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_LLAVA,
    )
    vision = _TOWER | {"model_type": "clip_vision_model", "image_size": side}
    options = tiles | {"image_seq_length": (side // 8) ** 2}
    config = _config(kind, tokenizer, {"model_type": "llama"}, vision, {"image_token_index": "<image>"}, **options)
    return config, processor, "</s>"


def _idefics3():
    specials = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    specials += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    roles = {"pad_token": "<|end_of_text|>"}
    tokenizer = _tokenizer(specials, "<|begin_of_text|>", "<|end_of_text|>", adds_bos=False, **roles)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_IDEFICS)
    options = {"scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
    config = _config("idefics3", tokenizer, {"model_type": "llama"}, _TOWER, {"image_token_id": "<image>"}, **options)
    return config, processor, "<end_of_utterance>"


def _internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>"}
    named |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    tokenizer = _qwen_tokenizer([], named)
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(size=_SQUARE),
        image_seq_length=4,
        chat_template=_chatml(_content("<IMG_CONTEXT>\n")),
    )
    tokens = {"image_token_id": "<IMG_CONTEXT>"}
    config = _config("internvl", tokenizer, {"model_type": "qwen2"}, _TOWER, tokens, image_seq_length=4)
    return config, processor, "<|endoftext|>"


def _mllama():
    specials = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|finetune_right_pad_id|>", "<|python_tag|>"]
    roles = {"eos_token": "<|eot_id|>", "pad_token": "<|finetune_right_pad_id|>"}
    tokenizer = _tokenizer([*specials, "<|image|>"], "<|begin_of_text|>", "<|end_of_text|>", **roles)
    template = _headers("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
    processor = transformers.MllamaProcessor(transformers.MllamaImageProcessor(size=_SQUARE), tokenizer, template)
    # A layer of cross-attention lies between the two usual ones. As in the published model, the image token has an
    # embedding but no logit.
    text = {"num_hidden_layers": 3, "cross_attention_layers": [1], "vocab_size": len(tokenizer) - 1}
    vision = _TOWER | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128}
    vision["attention_heads"] = vision.pop("num_attention_heads")
    return _config("mllama", tokenizer, text, vision, {"image_token_index": "<|image|>"}), processor, "<|eot_id|>"


_QWEN_TOWER = {"intermediate_size": 128, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 36}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
_QWEN_HYBRID = {key: value for key, value in ARCHITECTURES["qwen3_next"].items() if key != "num_experts"}
# Each of these returns a configuration, a processor and a token that stops generation as token 1 does.
VISION_ARCHITECTURES = {
    "gemma3": _gemma3,
    "qwen3_vl": partial(_qwen, "qwen3_vl", {}, _DEEPSTACK),
    "llama4": _llama4,
    "mistral3": _mistral3,
    "llava": partial(_llava, "llava"),
    "idefics3": _idefics3,
    "qwen2_5_vl": partial(_qwen, "qwen2_5_vl", {}, _QWEN_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}),
    "gemma4": _gemma4,
    "qwen3_vl_moe": partial(_qwen, "qwen3_vl_moe", ARCHITECTURES["qwen3_moe"], _DEEPSTACK),
    "qwen3_5": partial(_qwen, "qwen3_5", _QWEN_HYBRID, _QWEN3_TOWER),
    "qwen2_vl": partial(_qwen, "qwen2_vl", {}, {"embed_dim": 64, "mlp_ratio": 2}),
    "llava_next": partial(_llava, "llava_next"),
    "internvl": _internvl,
    "mllama": _mllama,
}
# These are stored in the older layout. The value is the template in tokenizer_config.json, if there is one.
_OLDER_LAYOUT = {"llava": None, "qwen2_5_vl": _QWEN_TEXT_ONLY}


def _open_the_way_for_images(model):
    """Gemma 3's projector and Mllama's gates start at zero, which would hide every picture."""
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):
            torch.nn.init.normal_(parameter, std=0.1)
        elif parameter.numel() == 1 and "gate" in name:
            torch.nn.init.constant_(parameter, 1.0)


def _use_older_layout(folder, tokenizer_template):
    """Keep the template in chat_template.json, and the settings for images and videos in files of their own."""

    def write(name, content):
        (folder / name).write_text(json.dumps(content, indent=2))

    write("chat_template.json", {"chat_template": (folder / "chat_template.jinja").read_text()})
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "processor_config.json").read_text())
    files = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
    for part, name in files.items():
        if part in settings:
            write(name, settings.pop(part) | {"processor_class": settings["processor_class"]})
    write("processor_config.json", settings)
    if tokenizer_template:
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        write("tokenizer_config.json", settings | {"chat_template": tokenizer_template})


def save_vision_model(folder: Path, name: str) -> Path:
    """Save the model and its processor as a Hub repository holds them, and return the folder."""
    config, processor, stop = VISION_ARCHITECTURES[name]()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        _open_the_way_for_images(model)
    model.generation_config.eos_token_id = list(dict.fromkeys([1, processor.tokenizer.convert_tokens_to_ids(stop)]))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if name in _OLDER_LAYOUT:
        _use_older_layout(folder, _OLDER_LAYOUT[name])
    return folder


def picture(seed: int, size: tuple[int, int] = (64, 48)) -> Image.Image:
    """Random coloured shapes. The size is the width and then the height."""
    draw = random.Random(seed)
    image = Image.new("RGB", size, tuple(draw.randbytes(3)))
    canvas = ImageDraw.Draw(image)
    for _ in range(8):
        (left, right), (top, bottom) = (sorted(draw.choices(range(side), k=2)) for side in size)
        draw.choice([canvas.rectangle, canvas.ellipse])((left, top, right, bottom), fill=tuple(draw.randbytes(3)))
    return image
