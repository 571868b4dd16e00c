"""This module lists a tokenizer's tokens, merges and stop tokens as the file's metadata."""

from collections.abc import Callable

from gguf import TokenType

from lorakeet.base import Json
from lorakeet_trainer.export.formats.gguf.refusal import refusal
from lorakeet_trainer.export.formats.gguf.splitting import SPACE

# llama.cpp has no list of stop tokens, but stops at a token in any of these roles.
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# It also stops at a token with one of these spellings, whatever the file says.
_ALWAYS_STOP = {
    *("</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<PAD>", "<REPO>"),
    *(f"<|{name}|>" for name in ("end", "endoftext", "end_of_text", "eot_id", "eom_id", "im_end", "return", "call")),
    *("<|flush|>", "<|calls|>", "<|tool_response>", "_<EOT>", "<｜end▁of▁sentence｜>", "[PAD]", "<reponame>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<|file_sep|>"),
}
# It takes a token with one of these spellings for a mark of infilling, and leaves it out of an answer.
_NEVER_PRINTED = {"<PRE>", "<SUF>", "<MID>"} | {
    form.format(part)
    for part in ("prefix", "suffix", "middle")
    for form in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")
}


def token_metadata(content: Json, pre_tokenizer: str | None, rows: int) -> Json:
    """Returns one token for each of the embeddings' `rows`, from the content of a tokenizer.json."""
    model = content["model"]
    added = {token["id"]: token for token in content["added_tokens"]}
    spelt = {index: token for token, index in model["vocab"].items()}
    spelt |= {index: token["content"] for index, token in added.items()}
    tokens = [spelt.get(index, f"<|spare row {index}|>") for index in range(rows)]
    if len(set(tokens)) < rows:
        raise refusal("the tokenizer has two tokens with one spelling, which llama.cpp cannot load")
    types = [TokenType.NORMAL if index in spelt else TokenType.UNUSED for index in range(rows)]
    for index in added.keys() & range(rows):
        types[index] = TokenType.CONTROL if added[index]["special"] else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if pre_tokenizer:
        if not merges:
            raise refusal("the tokenizer has no merges, which llama.cpp cannot load")
        metadata: Json = {"model": "gpt2", "pre": pre_tokenizer, "merges": [" ".join(merge) for merge in merges]}
    else:
        metadata = {"model": "llama", "pre": "default", "scores": _as_sentencepiece(tokens, types, merges)}
    return metadata | {"tokens": tokens, "token_type": [int(kind) for kind in types]}


def _as_sentencepiece(tokens: list[str], types: list[TokenType], merges: list[list[str]]) -> list[float]:
    """Returns the scores, by which llama.cpp orders its merges, and gives bytes and blanks their types."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    scores = [-1.0 - ranks.get(token, len(ranks)) for token in tokens]
    bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
    in_words = {character for token in tokens if len(set(token)) > 1 for character in token if character.isspace()}
    known = set(tokens)
    for index, token in enumerate(tokens):
        if token in bytes_:
            types[index] = TokenType.BYTE
        elif types[index] != TokenType.USER_DEFINED or len(set(token)) > 1:
            continue
        elif token[0] == SPACE:  # llama.cpp would print the signs of an added token, and not spaces.
            types[index] = TokenType.NORMAL
        elif token[0] in "\t\n" and token[0] not in in_words and {token[0], token[1:] or token} <= known:
            # Ollama would cut Gemma's runs of line breaks at the shortest. Merging longest first gives the same ids.
            types[index], scores[index] = TokenType.NORMAL, float(len(token))
    return scores


def stop_metadata(stops: list[int], tokens: list[str], added: list[str], notify: Callable[[str, str], None]) -> Json:
    """Returns the roles of the stop tokens, the first of which is EOS. `added` is the job's `addTokens`."""
    if len(stops) > len(_STOP_ROLES):
        cause = f"the model has {len(stops)} stop tokens, and the file holds {len(_STOP_ROLES)}"
        raise refusal(cause, "shorten eos_token_id in the model's generation_config.json, or remove `gguf`")
    for token in sorted(_ALWAYS_STOP.intersection(added).difference(tokens[stop] for stop in stops)):
        notify("GgufStopsEarly", f"llama.cpp ends an answer at any {token}; spell it otherwise in tokenizer.addTokens")
    for token in sorted(_NEVER_PRINTED.intersection(added)):
        notify("GgufTokensDiffer", f"llama.cpp never prints {token}; spell it otherwise in tokenizer.addTokens")
    roles: Json = {f"{role}_token_id": stop for role, stop in zip(_STOP_ROLES, stops, strict=False)}
    return roles | {"eos_token_ids": stops}  # Ollama's own engine reads this list.
