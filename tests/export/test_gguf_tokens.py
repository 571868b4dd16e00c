"""These tests compare the real llama.cpp's tokens, prompts and stops with those of transformers."""

import json

import pytest
from tokenizers import normalizers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_2

from tests.support import gguf_models as kinds
from tests.support.gguf_models import PIECES, awkward, byte_level, split, with_tokenizer
from tests.support.gguf_servers import gguf_of, llama_server, slow_or_long
from tests.support.marks import long_except
from tests.support.models import CHATML, rows
from tests.support.project import jsonl
from tests.support.templates import Family, source_of, talk

GGUF = {"output": {"gguf": {"quantization": "f16"}}, "training": {"maxSteps": 1}}
SYSTEM = [{"role": "system", "content": "Be a bird."}]
BYTE_LEVEL = {
    "gpt-2": lambda: byte_level(pre.ByteLevel(False), bos=False),
    "smollm": lambda: byte_level(pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(False)])),
    "llama 3": lambda: byte_level(split(kinds.LLAMA_3), ignore_merges=True),
    "llama 3 without BOS": lambda: byte_level(split(kinds.LLAMA_3), ignore_merges=True, bos=False),
    "phi-4": lambda: byte_level(split(kinds.LLAMA_3, "removed", invert=True), bos=False),
    "phi-4-mini": lambda: byte_level(split(kinds.GPT_4O, "removed", invert=True)),
    "qwen 2": lambda: byte_level(split(QWEN_2), normalizer=normalizers.NFC(), bos=False),
    "tekken": lambda: byte_level(split(kinds.TEKKEN), ignore_merges=True),
}
SENTENCEPIECE = {
    "llama 2": lambda: kinds.llama_2(source_of("mistral")),
    "mistral": lambda: kinds.llama_2(source_of("mistral"), legacy=True),
    "tinyllama": lambda: kinds.llama_2(kinds.UNMARKED),
    "phi-3": kinds.phi_3,
    "gemma": kinds.gemma,
}
# llama.cpp tells capitals from small letters only in ASCII, where a pre-tokenizer splits between the two.
CASED = [piece for piece in PIECES if piece.isascii() or not any(map(str.isalpha, piece))]


def trained(project, tokenizer, /, **spec):
    ran = project.run(base=with_tokenizer(project, tokenizer), **GGUF | spec)
    return ran, AutoTokenizer.from_pretrained(ran.adapter)


def assert_same_prompts(server, tokenizer, texts):
    for messages in (talk(texts[0]), SYSTEM + talk(texts[1]), talk(*texts[2:5]), SYSTEM + talk(*texts[5:10])):
        theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert server.prompt_ids(messages) == theirs


@pytest.mark.parametrize("name", slow_or_long(["llama 3", "qwen 2", "tekken"], BYTE_LEVEL))
def test_a_byte_level_tokenizer_gives_the_same_ids_and_text(project, name):
    added = ["<tool>", "größer ✓"]
    ran, tokenizer = trained(project, BYTE_LEVEL[name](), tokenizer={"addTokens": added})
    assert "llama.cpp" not in ran.log
    pieces = CASED if name in ("tekken", "phi-4-mini") else PIECES
    with llama_server(gguf_of(ran)) as server:
        for text in awkward(1, 300, [*pieces, *added, "<|im_end|>"]):
            assert server.ids(text, add_special=True) == tokenizer.encode(text), text
        text = "Über größer ✓<tool>\n🙂"
        assert server.post("/detokenize", tokens=server.ids(text))["content"] == text
        assert_same_prompts(server, tokenizer, awkward(2, 10, pieces))


@pytest.mark.parametrize("name", slow_or_long(["llama 2", "phi-3", "gemma"], SENTENCEPIECE))
def test_a_sentencepiece_tokenizer_gives_the_same_ids_in_prompts(project, name):
    ran, tokenizer = trained(project, SENTENCEPIECE[name]())
    assert "llama.cpp" not in ran.log
    with llama_server(gguf_of(ran)) as server:
        for text in awkward(1, 200):
            messages = talk(f"A{text}.")
            prompt = server.post("/apply-template", messages=messages)["prompt"]
            theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert server.ids(prompt, add_special=True) == theirs, text
        assert_same_prompts(server, tokenizer, [f"A{text}." for text in awkward(2, 10)])
        text = "red  bird\n\n\t🙂 日本語"
        assert server.post("/detokenize", tokens=server.ids(text))["content"].strip() == text


PLAIN_ROWS = {
    "pair": ({"prompt": "red bird", "completion": "\nsings"}, {}),
    "instruction": ({"instruction": "red bird", "output": "\nsings"}, {}),
    "text": ({"text": "red bird\nAnswer: sings"}, {"responseMarker": "\nAnswer: ", "chat": "auto"}),
    "rendered": (
        {"text": "<s><|im_start|>user\nred bird<|im_end|>\n<|im_start|>assistant\nsings<|im_end|>"},
        {"responseMarker": "<|im_start|>assistant\n", "chat": "auto"},
    ),
}


@pytest.mark.parametrize("form", long_except(["instruction"], PLAIN_ROWS))
def test_a_run_without_a_chat_template_is_asked_as_it_was_trained(project, form):
    row, data = PLAIN_ROWS[form]
    project.write("rows.jsonl", jsonl([row] * 6))
    spec = {"base": with_tokenizer(project, kinds.llama_2(CHATML)), "data": {"chat": "never"} | data}
    example = project.examples(**spec)[0]
    with llama_server(gguf_of(project.run(**spec, **GGUF))) as server:
        assert server.prompt_ids(talk("red bird")) == example["input_ids"][: example["labels"].count(-100)]


@pytest.mark.long
@pytest.mark.parametrize("name", kinds.TEMPLATES)
def test_a_stock_template_gives_the_same_prompts(project, name):
    ran, tokenizer = trained(project, Family(name).tokenizer)
    if name == "llama3_2":  # transformers would print today's date.
        tokenizer.chat_template = "{% set date_string = '01 Jan 2025' %}" + tokenizer.chat_template
    with llama_server(gguf_of(ran)) as server:
        assert_same_prompts(server, tokenizer, [f" A{text}.\n" for text in awkward(2, 10)])


def test_the_jobs_template_arguments_outlast_the_servers_own(project):
    template = source_of("qwen3") + "{{ pad_token }}"
    template = "{{ note + 'caf\\u00e9\\\\x' }}" + template
    arguments = {"enable_thinking": False, "note": "Bonjour\u00a0! 👩\u200d🚀 '\"\\\n"}
    changes = {"chatTemplateArgs": arguments, "padToken": "<pad>"}
    ran, tokenizer = trained(project, byte_level(split(QWEN_2), bos=False, template=template), tokenizer=changes)
    assert tokenizer.apply_chat_template(talk("a"), tokenize=False, add_generation_prompt=True).endswith(">\n\n<pad>")
    with llama_server(gguf_of(ran)) as server:
        assert_same_prompts(server, tokenizer, awkward(2, 10))


def test_it_stops_at_each_stop_token_and_prints_added_ones(project):
    tokenizer = byte_level(pre.ByteLevel(False))
    tokenizer.add_tokens(names := ["<a>", "<b>", "<c>"], special_tokens=True)
    base = with_tokenizer(project, tokenizer)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(names)}))
    project.write("rows.jsonl", jsonl(rows(6)))
    ran = project.run(base=base, tokenizer={"eosToken": "<stop>", "addTokens": ["<tool>"]}, **GGUF)
    tokenizer = AutoTokenizer.from_pretrained(ran.adapter)
    with llama_server(gguf_of(ran)) as server:

        def forced(token):
            bias = [[tokenizer.convert_tokens_to_ids(token), 1000]]
            (choice,) = server.chat(talk("red"), max_tokens=2, logit_bias=bias)["choices"]
            return choice["finish_reason"], choice["message"]["content"]

        assert [forced(token) for token in (*names, "</s>", "<|im_end|>", "<stop>")] == [("stop", "")] * 6
        assert forced("<tool>") == ("length", "<tool><tool>")


@pytest.mark.long
def test_each_added_token_that_llama_cpp_takes_for_its_own_is_warned_of(project):
    added = ["<|file_sep|>", "<reponame>", "<fim_pad>", "<|flush|>", "<|tool_response>", "<PRE>", "<|middle|>", "<a>"]
    ran, tokenizer = trained(project, byte_level(pre.ByteLevel(False)), tokenizer={"addTokens": added})
    with llama_server(gguf_of(ran)) as server:
        for token in added:
            bias = [[tokenizer.convert_tokens_to_ids(token), 1000]]
            (choice,) = server.chat(talk("red"), max_tokens=2, logit_bias=bias)["choices"]
            assert (choice["message"]["content"] != 2 * token) == (f"{token}; spell it" in ran.log), token


def test_the_check_warns_where_llama_cpp_would_read_or_stop_otherwise(project):
    log = project.check(base=with_tokenizer(project, kinds.phi_3()), tokenizer={"addTokens": ["<eos>"]}, **GGUF).log
    assert "treats blanks beside special tokens otherwise" in log and "ends an answer at any <eos>" in log
