"""Tokenizers. Each is wholly described by a few files, which travel with the data and with every checkpoint."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from nanopause.errors import UserError, first_line, require

SPEC = "tokenizer_spec.json"
END_TOKENS = ("<|endoftext|>", "<eot>", "<|end_of_text|>", "</s>", "<eos>", "<|im_end|>", "<|eot_id|>")

# Byte-level BPE files spell each byte as a printable character.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(b): b for b in PRINTABLE} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*PRINTABLE}))}


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, bytes]
    pieces: list[bytes | None]  # each id's bytes; None for a gap in the vocabulary
    encode_batch: Callable[[list[str]], list[np.ndarray]]  # special tokens in the text stay text
    eot: int  # opens every document and every prompt
    stops: tuple[int, ...]  # the ids that end a sample

    @cached_property
    def spec(self) -> dict[str, Any]:
        return json.loads(self.files[SPEC])

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def byte_counts(self) -> np.ndarray:
        return np.array([len(piece or b"") for piece in self.pieces])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.eot, self.pieces)).encode()).hexdigest()[:16]

    def silent_ids(self, vocab_size: int) -> list[int]:
        """A model's ids that have no text: the vocabulary's gaps, and any padding after it."""
        return [i for i in range(vocab_size) if i >= self.vocab_size or self.pieces[i] is None]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces[i] or b"" for i in ids if i not in self.stops)

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_bytes(ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def described(vocabulary: dict[str, bytes] | None = None, **spec: Any) -> Tokenizer:
    files = vocabulary or {}
    return from_files(files | {SPEC: json.dumps(spec | {"files": list(files)}, indent=1).encode()})


def from_files(files: dict[str, bytes]) -> Tokenizer:
    spec = json.loads(files[SPEC])
    kinds = {"bytes": byte_tokenizer, "characters": character_tokenizer, "tiktoken": bpe_tokenizer, "hf": hf_tokenizer}
    return kinds[spec["kind"]](spec, files)


def byte_tokenizer(spec: dict[str, Any], files: dict[str, bytes]) -> Tokenizer:
    def encode(texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    return Tokenizer(files, [*(bytes([b]) for b in range(256)), b""], encode, 256, (256,))


def character_tokenizer(spec: dict[str, Any], files: dict[str, bytes]) -> Tokenizer:
    """nanoGPT's character ids, then end-of-text, then 256 bytes that spell any character it never saw."""
    ids = {character: [i] for i, character in enumerate(spec["characters"])}
    eot = len(ids)

    def encode(texts: list[str]) -> list[np.ndarray]:
        rows = ([i for c in text for i in ids.get(c) or (eot + 1 + b for b in c.encode())] for text in texts)
        return [np.array(row, np.uint32) for row in rows]

    return Tokenizer(files, [*(c.encode() for c in ids), b"", *(bytes([b]) for b in range(256))], encode, eot, (eot,))


def bpe_tokenizer(spec: dict[str, Any], files: dict[str, bytes]) -> Tokenizer:
    ranks = {base64.b64decode(piece): int(i) for piece, i in map(bytes.split, files["vocab.tiktoken"].splitlines())}
    encoding = tiktoken.Encoding(spec["name"], pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens={})
    pieces = {i: piece for piece, i in ranks.items()} | {spec["eot"]: b""}

    def encode(texts: list[str]) -> list[np.ndarray]:
        return [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    return Tokenizer(files, [pieces.get(i) for i in range(spec["vocab_size"])], encode, spec["eot"], (spec["eot"],))


def hf_tokenizer(spec: dict[str, Any], files: dict[str, bytes]) -> Tokenizer:
    inner = require("tokenizers", "hf").Tokenizer.from_buffer(files["tokenizer.json"])
    inner.no_truncation()
    inner.no_padding()
    eot = spec["eot"]
    stops = tuple(dict.fromkeys([eot, *(i for i in map(inner.token_to_id, END_TOKENS) if i is not None)]))
    added = inner.get_added_tokens_decoder()
    stops = tuple(i for i in stops if i == eot or i in added)
    inner.add_special_tokens([inner.id_to_token(i) for i in stops])
    inner.encode_special_tokens = True  # which means: as ordinary text
    byte_level = "ByteLevel" in str(inner.decoder or inner.pre_tokenizer)
    anchor = inner.encode("a", add_special_tokens=False).ids
    skip = len(inner.decode(anchor))

    def piece(token: str, i: int) -> bytes:
        if i in added or i == eot:
            return b"" if i == eot else token.encode()
        if byte_level:
            return bytes(BYTE_OF[c] for c in token) if all(c in BYTE_OF for c in token) else token.encode()
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return inner.decode([*anchor, i])[skip:].encode()  # at the start of a text it would lose its space

    def encode(texts: list[str]) -> list[np.ndarray]:
        return [np.array(e.ids, np.uint32) for e in inner.encode_batch_fast(texts, add_special_tokens=False)]

    pieces = {i: piece(token, i) for token, i in inner.get_vocab().items()}
    return Tokenizer(files, [pieces.get(i) for i in range(max(pieces) + 1)], encode, eot, stops)


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer saved with a data set or a checkpoint."""
    try:
        names = [SPEC, *json.loads((folder / SPEC).read_bytes())["files"]]
        return from_files({Path(name).name: (folder / Path(name).name).read_bytes() for name in names})
    except UserError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"the tokenizer in {folder} is damaged ({first_line(error)})") from None


def get_tokenizer(name: str, eot: str | None = None) -> Tokenizer:
    """`bytes`, a tiktoken encoding, a tokenizer.json, a folder that has a tokenizer, or a model on the Hub."""
    path = Path(name)
    if name == "bytes":
        return described(kind="bytes", name=name)
    if name in tiktoken.list_encoding_names():
        return download_tiktoken(name)
    if saved := [*path.glob(SPEC), *path.glob(f"step_*/{SPEC}")]:  # a data set, a checkpoint or a run
        return load_tokenizer(saved[0].parent)
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix.lower() != ".json":
        hub = require("huggingface_hub", "hf")
        try:
            path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        except Exception as error:
            raise UserError(
                f"cannot get the tokenizer {name} from the Hub ({first_line(error)}): "
                "pass --tokenizer=bytes, gpt2, cl100k_base or the path of a tokenizer.json"
            ) from None
    return read_tokenizer_json(path, Path(name).name, eot)


def download_tiktoken(name: str) -> Tokenizer:
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot download the tokenizer {name} ({type(error).__name__}): point TIKTOKEN_CACHE_DIR at a cache "
            "that holds it, or pass as --tokenizer a data set or checkpoint that uses it, or a tokenizer.json"
        ) from None
    lines = b"".join(b"%s %d\n" % (base64.b64encode(piece), i) for piece, i in encoding._mergeable_ranks.items())
    spec = dict(name=name, pattern=encoding._pat_str, eot=encoding.eot_token, vocab_size=encoding.n_vocab)
    return described({"vocab.tiktoken": lines}, kind="tiktoken", **spec)


def read_tokenizer_json(path: Path, name: str, eot: str | None) -> Tokenizer:
    tokenizers, content = require("tokenizers", "hf"), path.read_bytes()
    try:
        content = content.decode("utf-8-sig").encode()
        inner = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:
        raise UserError(f"{path} is not a UTF-8 tokenizer.json ({first_line(error)})") from None
    # A model that puts a token of its own before every text, as Llama does, has that token open its documents.
    marked = inner.encode("a")
    opener = marked.tokens[:1] if marked.special_tokens_mask[:1] == [1] else []
    ids = [i for i in map(inner.token_to_id, [eot] if eot else [*opener, *END_TOKENS]) if i is not None]
    if not ids:
        raise UserError(
            f"{path} has no end-of-text token {eot or 'of a usual name'}: name one of its tokens with --eot"
        )
    return described({"tokenizer.json": content}, kind="hf", name=name, eot=ids[0])
