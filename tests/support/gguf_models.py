"""Tiny models in which no weight is left at a neutral value, and tokenizers of each kind that GGUF carries."""

import io
import json
import random
import shutil
from functools import cache

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

from tests.support.models import CHATML, WORDS
from tests.support.templates import source_of

PIECES = [
    *WORDS,
    *(
        "The",
        "camelCase",
        "HTTPServer",
        "don't",
        "I'LL",
        "we've",
        "'S",
        "naïve",
        "Über",
        "привет",
        "Мир",
        "日本語",
        "한국",
    ),
    *(
        "7",
        "42",
        "2025",
        "1234567",
        "3.14",
        "٣٤",
        "½",
        "🙂",
        "👩‍🚀",
        "…",
        "--",
        "?!",
        "://",
        "(x)",
        '"',
        "\\",
        "$",
        "_",
    ),
    *(" ", " ", " ", " ", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\n\n\n", "\r\n", "\t", "\t\t", ".\n/", "\u00a0"),
]
# These are spelt as the models' own tokenizer.json files spell them.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Its turns are spelt in ordinary text, and it prints no BOS, as TinyLlama's.
UNMARKED = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
TEMPLATES = [
    *(
        "llama3",
        "llama3_1",
        "llama3_2",
        "mistral",
        "mistral_v2",
        "qwen2_5",
        "qwen3",
        "gemma3",
        "phi3",
        "phi3_5",
        "phi4",
    ),
    *("smollm2", "deepseek_r1_distill"),
]


def awkward(seed, count, pieces=PIECES):
    draw = random.Random(seed)
    return ["".join(draw.choices(pieces, k=draw.randint(1, 24))) for _ in range(count)]


def enlivened(base, folder):
    """A copy of a model whose norms and biases are random, as they start at one and at zero."""
    shutil.copytree(base, folder)
    draw = torch.Generator().manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    noisy = {key: t + 0.3 * torch.randn(t.shape, generator=draw) for key, t in tensors.items() if t.ndim == 1}
    save_file(tensors | noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_tokenizer(project, tokenizer, kind="llama", **changes):
    """A model with this tokenizer, and a few spare rows."""
    stops = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    base = project.models(kind, stops_at_turn_end=False, vocab_size=len(tokenizer) + 5, **stops | changes)
    folder = shutil.copytree(base, project.folder / "base", ignore=shutil.ignore_patterns("token*", "chat*"))
    tokenizer.save_pretrained(folder)
    return folder


@cache
def _merged_across_words():
    """Its merges cross every boundary, so that text that is split otherwise gets other ids."""
    backend = Tokenizer(BPE())
    backend.pre_tokenizer, backend.decoder = pre.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    options = {"vocab_size": 1500, "initial_alphabet": pre.ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator(awkward(0, 1500), trainers.BpeTrainer(special_tokens=["<s>", "</s>"], **options))
    return backend.to_str()


def split(pattern, behavior="isolated", invert=False):
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.ByteLevel(False, use_regex=False)])


def byte_level(pre_tokenizer, ignore_merges=False, normalizer=None, bos=True, template=CHATML):
    """No merge gives its token "HTTPServer", so that `ignore_merges` matters."""
    content = json.loads(_merged_across_words())
    merges = [merge for merge in content["model"]["merges"] if "".join(merge) not in ("HTTPServer", "bird")]
    content["model"] |= {"merges": merges, "ignore_merges": ignore_merges}
    backend = Tokenizer.from_str(json.dumps(content))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


@cache
def _pieces(*symbols):
    """The vocabulary and merges that SentencePiece learns, as transformers converts them."""
    written = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 600, "hard_vocab_limit": False, "byte_fallback": True}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    texts = awkward(0, 1500, [piece for piece in PIECES if not set(piece) & set("\r\n\t🙂")])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=written,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=list(symbols),
        num_threads=1,
        **options,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    vocabulary = {model.id_to_piece(index): index for index in range(len(model))}
    return {"vocab": vocabulary, "merges": transformers.tokenization_utils_base.generate_merges(vocabulary)}


def llama_2(template, legacy=False):
    return transformers.LlamaTokenizer(**_pieces(), legacy=legacy, add_bos_token=True, chat_template=template)


def phi_3():
    """Each part of a text gets a space before it, and the turns' tokens swallow the blanks after them."""
    backend = Tokenizer.from_str(llama_2(None).backend_tokenizer.to_str())
    backend.pre_tokenizer, backend.post_processor = None, None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    turns = [
        AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in ("system", "user", "assistant", "end")
    ]
    backend.add_special_tokens(["<|endoftext|>", *turns])
    named = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source_of("phi3_5"), **named)


def gemma(template="gemma3"):
    """Runs of blanks are added tokens, which are not special."""
    runs = [blank * length for blank in "\n\t" for length in range(1, 5)]
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = transformers.GemmaTokenizer(
        **_pieces(*runs), add_bos_token=True, chat_template=source_of(template), **named
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in (*runs, "▁▁")])
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    return tokenizer
