"""Tokenizers. Each is wholly described by a few files, which travel with the data and with every checkpoint."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from nanopause.data.model_files import BESIDE, END_TOKENS, TEMPLATE, download_tokenizer, read_model_files
from nanopause.data.tokenizer_json import TokenizerJson, open_tokenizer_json
from nanopause.errors import UserError, first_line

SPEC = "tokenizer_spec.json"
MODEL_FILES = (SPEC, "vocab.tiktoken", "tokenizer.json", *BESIDE)  # all that `model_tokenizer` may read
PROBE = "It's 1234567 o'CLOCK, WE'LL see.  \n\n\tnaïve 世界 🙂 x_y(z)  \r\n  "


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, bytes]
    pieces: list[bytes | None]  # each id's bytes: empty for a control token, and None for a gap in the vocabulary
    encode_batch: Callable[[list[str]], list[np.ndarray]]  # special tokens in the text stay text
    eot: int  # opens every document and every prompt
    stops: tuple[int, ...]  # the ids that end a sample
    library: TokenizerJson | None = None  # what runs a tokenizer.json

    @cached_property
    def spec(self) -> dict[str, Any]:
        return json.loads(self.files[SPEC])

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def chat_template(self) -> str:
        return self.files.get(TEMPLATE, b"").decode()

    @cached_property
    def files_digest(self) -> str:
        """Of all that it was made from, the chat template included."""
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Of what the ids stand for. It is part of every data set's fingerprint, so its value must never change."""
        spelt = list(self.pieces)
        for i, name in self.library.added.items() if self.library else ():
            spelt[i] = b"" if i == self.eot else name.encode()
        return hashlib.sha256(repr((self.eot, spelt)).encode()).hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers only if they give a text the same ids."""
        rules = self.library.rules() if self.library else {}
        digest = hashlib.sha256(json.dumps([self.vocabulary_fingerprint, rules], sort_keys=True).encode())
        words = [piece.decode(errors="ignore") for piece in self.pieces if piece]
        texts = ["\n".join(words[start : start + 64]) for start in range(0, len(words), 64)]
        for ids in self.encode_batch([PROBE, *texts]):  # shows the splitting pattern, and any merge that is missing
            digest.update(ids.astype("<u4").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def byte_counts(self) -> np.ndarray:
        return np.array([len(piece or b"") for piece in self.pieces])

    @cached_property
    def added_space(self) -> bytes:
        """The space that SentencePiece's tokenizers put before a text. Others put nothing."""
        return b" " if self.decode_bytes(self.encode("a")).startswith(b" ") else b""

    def count_bytes(self, ids: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The bytes of text in each token. `first` is true for those that start a document's text."""
        counts = self.byte_counts[ids]
        counts[first] = [len((self.pieces[i] or b"").removeprefix(self.added_space)) for i in ids[first]]
        return counts

    def silent_ids(self, vocab_size: int) -> list[int]:
        """A model's ids that have no text: the vocabulary's gaps, and any padding after it."""
        return [i for i in range(vocab_size) if i >= self.vocab_size or self.pieces[i] is None]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """What these tokens add to a text."""
        return b"".join(self.pieces[i] or b"" for i in ids if i not in self.stops)

    def decode(self, ids: Iterable[int]) -> str:
        """A whole text, from its start."""
        return self.decode_bytes(ids).removeprefix(self.added_space).decode(errors="replace")

    def loses(self, text: str, ids: np.ndarray) -> bool:
        """Whether a text's ids fail to spell it. Only a tokenizer.json can normalise or drop characters."""
        if not self.library:
            return False
        spelt = b"".join([self.pieces[i] or b"" for i in ids.tolist()])
        return spelt not in (text.encode(), self.added_space + text.encode())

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
    special = {"<|endoftext|>": spec["eot"]}  # never allowed in a text; but with none tiktoken runs at half its speed
    encoding = tiktoken.Encoding(spec["name"], pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens=special)
    pieces = {i: piece for piece, i in ranks.items()} | {spec["eot"]: b""}

    def encode(texts: list[str]) -> list[np.ndarray]:
        return [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    return Tokenizer(files, [pieces.get(i) for i in range(spec["vocab_size"])], encode, spec["eot"], (spec["eot"],))


def hf_tokenizer(spec: dict[str, Any], files: dict[str, bytes]) -> Tokenizer:
    eot, stops = spec["eot"], spec.get("stops", [])
    library = open_tokenizer_json(files["tokenizer.json"], eot, stops)
    usual = [library.controls[name] for name in END_TOKENS if name in library.controls]
    stops = tuple(dict.fromkeys([eot, *usual, *stops]))
    return Tokenizer(files, library.pieces(), library.encode_batch, eot, stops, library)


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
    path = Path(name).expanduser()
    if name == "bytes":
        return described(kind="bytes", name=name)
    if name in tiktoken.list_encoding_names():
        return download_tiktoken(name)
    if saved := [*path.glob(SPEC), *path.glob(f"step_*/{SPEC}")]:  # a data set, a checkpoint or a run
        return load_tokenizer(saved[0].parent)
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix.lower() != ".json":
        try:
            path = download_tokenizer(name)
        except UserError as error:
            raise UserError(f"{error}; --tokenizer also takes bytes, gpt2, cl100k_base or a tokenizer.json") from None
    return read_tokenizer_json(path, Path(name).name, eot)


def model_tokenizer(folder: Path, name: str, eot: str | None = None) -> Tokenizer:
    """The tokenizer in a model's folder, with its chat template and stop tokens."""
    if (folder / SPEC).exists():  # one of our exports
        return load_tokenizer(folder)
    return read_tokenizer_json(folder / "tokenizer.json", name, eot)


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
    files, spec = read_model_files(path, eot)
    return described(files, kind="hf", name=name, **spec)
