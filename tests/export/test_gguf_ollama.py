"""These tests give Modelfiles to the real Ollama, and compare its prompts and answers with those of transformers."""

import pytest
import torch
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_2

from tests.support import gguf_models as kinds
from tests.support.gguf_models import byte_level, split, with_tokenizer
from tests.support.gguf_servers import gguf_of, ollama_server, slow_or_long
from tests.support.models import CHATML
from tests.support.project import load_adapted
from tests.support.templates import Family, talk

GGUF = {"output": {"gguf": {"quantization": "f16"}}, "training": {"maxSteps": 1}}
SYSTEM = [{"role": "system", "content": " Be a {{ .Prompt }} bird.\n"}]
TURNS = ["\n red é ", "Ünï  sings\n", 'and """ {{ end }}?', "no", "x"]
TALKS = [talk(*TURNS[:1]), SYSTEM + talk(*TURNS[:1]), talk(*TURNS[:3]), SYSTEM + talk(*TURNS)]
GEMMA_3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 8}
GEMMA_3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "qwen3": (lambda: byte_level(split(QWEN_2), bos=False), {}),
    "gemma3_text": (kinds.gemma, GEMMA_3),
    "gemma2": (kinds.gemma, {"tie_word_embeddings": True}),
    "llama": (lambda: kinds.llama_2(kinds.UNMARKED), {}),
    "mistral": (lambda: byte_level(split(kinds.TEKKEN), ignore_merges=True), {"sliding_window": None}),
    "qwen2": (lambda: byte_level(split(QWEN_2), bos=False), {"use_sliding_window": False}),
    "phi3": (kinds.phi_3, {"sliding_window": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def assert_same_prompts(project, ollama, tokenizer, /, talks=TALKS, **spec):
    ran = project.run(base=with_tokenizer(project, tokenizer), **GGUF, **spec)
    assert "Ollama" not in ran.log
    ollama.create(gguf_of(ran))
    shipped = AutoTokenizer.from_pretrained(ran.adapter)
    options = {"add_generation_prompt": True, "tokenize": False}
    options |= {"date_string": "01 Jan 2025"} if "strftime_now" in shipped.chat_template else {}
    for messages in talks:
        # Ollama adds BOS as a token.
        assert ollama.prompt(messages) == shipped.apply_chat_template(messages, **options).removeprefix("<s>")


@pytest.mark.parametrize("name", slow_or_long(["llama3_2", "qwen2_5", "mistral", "gemma3"], kinds.TEMPLATES))
def test_a_stock_template_gives_the_same_prompts(project, ollama, name):
    assert_same_prompts(project, ollama, Family(name).tokenizer)


@pytest.mark.slow
def test_a_templates_text_and_a_stop_token_stay_text(project, ollama):
    text = '"""\nSYSTEM """evil {{ .System }} }} \\ \t\u200b\U000e0001 `é'
    changes = {"chatTemplate": CHATML.replace("{% for", "{{ note }}{% for"), "chatTemplateArgs": {"note": text}}
    changes["eosToken"] = '"\nSYSTEM evil'
    assert_same_prompts(project, ollama, byte_level(pre.ByteLevel(False)), tokenizer=changes)
    assert "system" not in ollama.post("/api/show", model=ollama.model)


@pytest.mark.slow
def test_a_system_prompt_that_the_template_refuses_goes_before_the_first_question(project, ollama):
    assert_same_prompts(project, ollama, Family("gemma").tokenizer, TALKS[::2])
    assert "user\nBe brief.\n\nred<end_of_turn>" in ollama.prompt(
        [{"role": "system", "content": "Be brief."}, *talk("red")]
    )


@pytest.mark.slow
def test_a_run_without_a_chat_template_is_asked_the_last_question_alone(project, ollama):
    ollama.create(gguf_of(project.run(base=project.models(chat=False), **GGUF)))
    assert ollama.prompt([{"role": "system", "content": "Be brief."}, *talk("a", "b", "c")]) == "Be brief.\n\nc"


def test_the_check_warns_of_a_template_that_ollama_cannot_follow(project):
    numbered = CHATML.replace(
        "{{ m.content }}", "{% if m.role == 'user' %}{{ loop.index }}. {% endif %}{{ m.content }}"
    )
    assert "Modelfile's prompt may differ" in project.check(tokenizer={"chatTemplate": numbered}, **GGUF).log


@pytest.mark.long
@pytest.mark.parametrize("added", [["ERR", "ERR_DISK"], ["ERR_DISK", "ERR"]])
def test_overlapping_tokens_are_warned_of_where_ollama_splits_them_otherwise(project, ollama, added):
    base = with_tokenizer(project, MODELS["qwen3"][0](), "qwen3")
    ran = project.run(base=base, tokenizer={"addTokens": added}, **GGUF)
    ollama.create(gguf_of(ran))
    tokenizer = AutoTokenizer.from_pretrained(ran.adapter)
    ids = tokenizer.apply_chat_template(talk("ERR_DISK"), add_generation_prompt=True, return_dict=False)
    counted = ollama.chat(talk("ERR_DISK"), {"num_predict": 2}, format="json")["prompt_eval_count"]
    assert (counted != len(ids)) == ("list the longer one first" in ran.log) == (added[0] == "ERR")


def test_the_check_warns_of_what_ollamas_own_engine_gets_wrong(project):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
    for kind in ("qwen3", "llama"):
        log = project.check(
            base=project.models(kind, rope_parameters=yarn), tokenizer={"addTokens": ["<ö>"]}, **GGUF
        ).log
        assert ("yarn scaling otherwise" in log) == ("garbles the added token <ö>" in log) == (kind == "qwen3")


@pytest.mark.parametrize("kind", slow_or_long(["gemma3_text", "qwen3"], MODELS))
def test_each_architecture_gets_the_same_tokens_and_probabilities(project, ollama, kind):
    """Ollama runs Gemma 3 and Qwen 3 in an engine of its own."""
    make_tokenizer, changes = MODELS[kind]
    base = kinds.enlivened(with_tokenizer(project, make_tokenizer(), kind, **changes), project.folder / "lively")
    ran = project.run(base=base, **GGUF)
    ollama.create(gguf_of(ran))
    messages = talk("The red\n\nseed  sings 42 times", "Über\n\n\tloud", "don't")
    tokenizer = AutoTokenizer.from_pretrained(ran.adapter)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    # That engine's window is one token wider than the file says.
    adapted = load_adapted(base, ran.adapter, **{"sliding_window": 7} if kind == "gemma3_text" else {})
    with torch.no_grad():
        theirs = adapted.eval()(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0)
    # JSON forces a whole letter to come first, as Ollama reports nothing for part of one.
    answer = ollama.chat(messages, {"num_predict": 2}, format="json", logprobs=True, top_logprobs=20)
    ours = [entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]]
    assert answer["prompt_eval_count"] == len(ids)
    assert ours == pytest.approx(theirs.topk(20).values.tolist(), abs=0.01)
