"""A tokenizer's files: a SentencePiece model alone is read, and what is shipped loads in transformers 4 and 5."""

import io
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version

import pytest
import sentencepiece
import transformers

from lorakeet.data import Tokenizer
from lorakeet_trainer.data.tokenizer_files import load_tokenizer, save_tokenizer
from lorakeet_trainer.data.vocabulary import Vocabulary
from tests.support.models import CHATML, make_config, make_tokenizer, rows
from tests.support.project import jsonl

TEXTS = ["red bird", " red  bird 123\n\né 🦜", "<|im_start|>user\nred<|im_end|> no</s>yes", "a<role> b<stop>[PAD]"]
TALK = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "bird"}]
# It prints what a client finds in each folder, under whichever transformers it runs with.
DESCRIBE = """
def describe(folder, texts, talk):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = dict(tokenizer(texts))
    return {
        "encoded": encoded,
        "decoded": tokenizer.batch_decode(encoded["input_ids"], skip_special_tokens=True),
        "chat": tokenizer.apply_chat_template(talk, return_dict=True)["input_ids"],
        "special": sorted(set(tokenizer.all_special_tokens)),
        "named": [tokenizer.eos_token_id, tokenizer.pad_token_id, getattr(tokenizer, "image_token", None)],
        "size": len(tokenizer),
    }
"""


@cache
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["prompt"] for row in rows(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.xfail(version("transformers").startswith("5.17."), reason="its conversion drops the leading space")
def test_a_sentencepiece_model_alone_gives_its_own_ids(project):
    files = shutil.ignore_patterns("tokenizer*")
    base = shutil.copytree(project.models(chat=False), project.folder / "base", ignore=files)
    assert "tokenizer" in project.refusal("ModelNotFound", base=base)
    project.write("base/tokenizer.model", pieces())
    project.write("rows.jsonl", jsonl([{"text": "red bird  é\nno"}]))
    (example,) = project.examples(base=base)
    reference = sentencepiece.SentencePieceProcessor(model_proto=pieces())
    assert example["input_ids"] == reference.encode("red bird  é\nno", add_eos=True)


def from_pieces(name, **settings):
    def write(folder):
        (folder / "tokenizer.model").write_bytes(pieces())
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name} | settings))

    return write


def from_merges(name, **settings):
    def write(folder):
        make_tokenizer().save_pretrained(folder)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name} | settings))

    return write


LISTED = {"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}
FAMILIES = {
    "llama 2": ("llama", from_pieces("LlamaTokenizer", add_bos_token=True, legacy=False)),
    "llama 2 without BOS": ("llama", from_pieces("LlamaTokenizer", add_bos_token=False, add_prefix_space=False)),
    "llama 3": ("llama", from_merges("PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>", **LISTED)),
    "mistral": ("mistral", from_pieces("LlamaTokenizer", add_bos_token=True, legacy=True)),
    "phi 3": ("phi3", from_pieces("LlamaTokenizer", add_bos_token=False, legacy=False, **LISTED)),
    "gemma 3": (
        "gemma3_text",
        from_pieces("GemmaTokenizer", extra_special_tokens={"image_token": "<image>"}, **LISTED),
    ),
    "qwen": ("qwen2", from_merges("Qwen2Tokenizer", **LISTED)),
    "gpt-2": ("gpt2", from_merges("GPT2Tokenizer", add_prefix_space=True)),
}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Each family's folder as an adapter and as a merged model has it, with the ids that training saw."""
    folders = {}
    for name, (kind, write) in FAMILIES.items():
        base, adapter, merged = (tmp_path_factory.mktemp(part) for part in ("base", "adapter", "merged"))
        make_config(kind).save_pretrained(base)
        write(base)
        changes = Tokenizer(addTokens=["<role>"], eosToken="<stop>", padToken="[PAD]", chatTemplate=CHATML)
        vocabulary = Vocabulary(load_tokenizer(base, name, False), changes, 999, [])
        ids = vocabulary.tokenizer(TEXTS)["input_ids"]
        save_tokenizer(vocabulary.tokenizer, vocabulary.shipped_templates(), adapter)
        shutil.copytree(adapter, merged, dirs_exist_ok=True)
        shutil.copy(base / "config.json", merged)
        folders |= {f"{name} adapter": (adapter, ids), f"{name} merged": (merged, ids)}
    return folders


def test_the_shipped_tokenizer_gives_the_ids_of_training(shipped):
    for name, (folder, ids) in shipped.items():
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] == ids, name


def described(folders, **environment):
    script = DESCRIBE + "import json, sys, transformers\nfolders, *given = json.load(sys.stdin)\n"
    script += "print(json.dumps([transformers.__version__, {k: describe(v, *given) for k, v in folders.items()}]))"
    given = json.dumps([folders, TEXTS, TALK], default=str)
    options = {"input": given, "env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
    return json.loads(subprocess.run([sys.executable, "-c", script], check=True, **options).stdout)


@pytest.mark.install
def test_transformers_4_reads_the_shipped_tokenizer_as_5_does(shipped, project, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "old", "transformers==4.57.*"], check=True
    )
    folders = {name: folder for name, (folder, _) in shipped.items()}
    ran = project.run(tokenizer={"eosToken": "<stop>"}, output={"merge": True})
    folders |= {"a run's adapter": ran.adapter, "a run's merged model": ran.merged}
    version, old = described(folders, PYTHONPATH=str(tmp_path / "old"), USE_TORCH="0")
    assert version.startswith("4.57.")
    for name, new in described(folders)[1].items():
        assert old[name] == new, name
