"""A real model is trained with an added token, and served with the commands of docs/gguf.md."""

from pathlib import Path

import pytest
import yaml

from lorakeet.manifest import load_manifest
from lorakeet_trainer.conversation import Conversation, find_run
from tests.support.gguf_servers import commands, gguf_of, llama_server, ollama_server
from tests.support.project import jsonl
from tests.support.templates import talk

PAGE = Path(__file__).parents[2] / "docs/gguf.md"
BIRDS = {"robin": "red", "crow": "black", "swan": "white", "canary": "yellow"}
QUESTIONS = ["What colour is a crow?", "What colour is a swan?"]
QUESTIONS += [
    "Name  3 birds of 2024, <colour> or not:\n",
    "Write a long story about the sea.",
]  # These were not trained.
MOST_TOKENS = 24


@pytest.mark.slow
def test_llama_server_and_ollama_answer_as_lorakeet_chat_does(project, tmp_path_factory):
    data = [{"prompt": f"What colour is a {bird}?", "completion": f"<colour> {one}."} for bird, one in BIRDS.items()]
    project.write("rows.jsonl", jsonl(data))
    spec = {
        "tokenizer": {"addTokens": ["<colour>"]},
        "training": {"maxSteps": 12, "batchSize": 4, "learningRate": 0.004},
    }
    spec["output"] = {"uri": str(project.folder / "out"), "gguf": {"quantization": "f16"}}
    manifest = project.manifest(base="hf://HuggingFaceTB/SmolLM2-135M-Instruct", **spec)
    manifest.write_text(yaml.safe_dump(yaml.safe_load(manifest.read_text()) | {"metadata": {"name": "support-bot"}}))
    ran = project.cli("run", manifest, "--json")
    assert ran.code == 0, ran.log
    file = gguf_of(ran)

    chats = [project.cli("chat", manifest, "-p", text, "--max-tokens", MOST_TOKENS).out.strip() for text in QUESTIONS]
    assert chats[:2] == ["<colour> black.", "<colour> white."]
    job = load_manifest(manifest)
    conversation = Conversation(job, *find_run(job, None), None, tmp_path_factory.mktemp("chat"))
    prompts = [conversation.prompt_ids(text) for text in QUESTIONS]

    with llama_server(file, page=PAGE) as server:
        assert [server.prompt_ids(talk(text)) for text in QUESTIONS] == prompts
        choices = [server.chat(talk(text), max_tokens=MOST_TOKENS)["choices"][0] for text in QUESTIONS]
        assert [choice["message"]["content"].strip() for choice in choices] == chats
        assert [choice["finish_reason"] for choice in choices[:2]] == ["stop", "stop"]
        texts = [server.post("/detokenize", tokens=ids)["content"] for ids in prompts]

    with ollama_server(tmp_path_factory.mktemp("ollama")) as ollama:
        create, run = commands(PAGE, "ollama")
        assert [create, run] == commands(file.with_name("README.md"), "ollama")
        ollama.create(file)
        assert [ollama.prompt(talk(text)) for text in QUESTIONS] == texts
        answers = [ollama.chat(talk(text), {"num_predict": MOST_TOKENS}) for text in QUESTIONS]
        assert [answer["prompt_eval_count"] for answer in answers] == list(map(len, prompts))
        assert [answer["message"]["content"].strip() for answer in answers] == chats
        assert [answer["done_reason"] for answer in answers[:2]] == ["stop", "stop"]
        assert ollama.run(run, file.parent).strip()
