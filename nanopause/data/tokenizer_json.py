"""A tokenizer.json, run by the tokenizers library so that text never becomes a control token.

The library turns "</s>" in a text into that token. Its switch against this does not reach a Unigram model, whose
vocabulary holds the same name. So each control token is renamed to MARK + its name, which no text spells.
"""

import json
import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from nanopause.errors import require

MARK = f"{secrets.randbelow(10**24):024d}"  # in digits, which normalizers leave alone; no result depends on it

# Byte-level BPE files spell each byte as a printable character.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(b): b for b in PRINTABLE} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*PRINTABLE}))}


@dataclass(frozen=True)
class TokenizerJson:
    inner: Any  # a tokenizers.Tokenizer, with its control tokens renamed
    eot: int

    @cached_property
    def added(self) -> dict[int, str]:
        """The tokens that the file adds to its model's, control tokens among them, under their own names."""
        return {i: token.content.removeprefix(MARK) for i, token in self.inner.get_added_tokens_decoder().items()}

    @cached_property
    def controls(self) -> dict[str, int]:
        return {name: i for i, name in self.added.items() if self.inner.token_to_id(MARK + name) is not None}

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        rows = (np.array(encoding.ids, np.uint32) for encoding in self.inner.encode_batch_fast(texts))
        return [ids[ids != self.eot] for ids in rows]  # some files also use it for characters that they lack

    def pieces(self) -> list[bytes | None]:
        """Each id's text. A control token has none."""
        byte_level = "ByteLevel" in str(self.inner.decoder or self.inner.pre_tokenizer)
        anchor = self.inner.encode("a").ids
        skip = len(self.inner.decode(anchor))

        def piece(token: str, i: int) -> bytes:
            if token.startswith(MARK):
                return b""
            if byte_level:
                in_bytes = i not in self.added and all(c in BYTE_OF for c in token)
                return bytes(BYTE_OF[c] for c in token) if in_bytes else token.encode()
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return self.inner.decode([*anchor, i])[skip:].encode()  # at the start of a text it would lose its space

        pieces = {i: piece(token, i) for token, i in self.inner.get_vocab().items()}
        return [pieces.get(i) for i in range(max(pieces) + 1)]

    def rules(self) -> dict[str, Any]:
        """All that sets it apart from a byte-level BPE that merges in the order of its ids, as tiktoken's do."""
        state = json.loads(self.inner.to_str().replace(MARK, ""))
        model, splitter = state["model"], state["pre_tokenizer"] or {}
        if model["type"] == "BPE":
            del model["type"]
            vocab = model.pop("vocab")
            results = [vocab.get(left + right, -1) for left, right in model["merges"]]
            if all(earlier < later for earlier, later in pairwise(results)):
                del model["merges"]
        splitter.pop("trim_offsets", None)
        as_gpt2 = splitter == dict(type="ByteLevel", add_prefix_space=False, use_regex=True)
        rules = model | dict(
            normalizer=state["normalizer"],
            splitter=None if as_gpt2 else [splitter],
            added=[token for token in state["added_tokens"] if not token["special"]],
        )
        return {key: value for key, value in rules.items() if value}


def rename_in_model(model: dict[str, Any], names: set[str]) -> None:
    def renamed(token: str) -> str:
        return MARK + token if token in names else token

    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if isinstance(model["vocab"], list):  # Unigram
        model["vocab"] = [(renamed(token), score) for token, score in model["vocab"]]
    elif not names.isdisjoint(model["vocab"]):
        model["vocab"] = {renamed(token): i for token, i in model["vocab"].items()}
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in pairs if names.isdisjoint([*pair, "".join(pair)])]


def open_tokenizer_json(content: bytes, eot: int, stops: list[int]) -> TokenizerJson:
    """The control tokens are the file's special tokens, end-of-text, and any other added token that is a stop."""
    state = json.loads(content)
    model, added = state["model"], state.setdefault("added_tokens", [])
    if all(token["id"] != eot for token in added):
        vocab = model["vocab"]
        name = vocab[eot][0] if isinstance(vocab, list) else next(token for token in vocab if vocab[token] == eot)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added.append(dict(id=eot, content=name, special=True, **flags))
    controls = [token for token in added if token["special"] or token["id"] in (eot, *stops)]
    rename_in_model(model, {token["content"] for token in controls})
    for token in controls:
        token.update(content=MARK + token["content"], special=True)

    # Whoever saved the file may have left these on. They would cut, pad, wrap or randomise every document.
    state.update(truncation=None, padding=None, post_processor=None)
    for key in ("dropout", "alpha", "nbest_size"):
        model.pop(key, None)
    return TokenizerJson(require("tokenizers", "hf").Tokenizer.from_str(json.dumps(state)), eot)
