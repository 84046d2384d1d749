"""A text file as a data set, to score a model on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanopause.data.chunks import cut
from nanopause.data.dataset import Dataset
from nanopause.data.encode import Encoder
from nanopause.data.readers import Reading, kind_of, read_text
from nanopause.data.shards import ShardWriter, Tokens, token_dtype
from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import UserError


@contextmanager
def text_dataset(path: Path, tokenizer: Tokenizer, encoding: str = "utf-8") -> Iterator[Dataset]:
    """The whole file is one document, and is the validation set. Its `caveat` says if the tokenizer lost text."""
    if kind_of(path.name) != "text":
        raise UserError(f"{path} is not plain text: give it to prepare.py as --val, and pass --data here")
    encoder, lossy = Encoder(tokenizer, Reading()), False
    with tempfile.TemporaryDirectory() as scratch:
        writer = ShardWriter(Path(scratch), "val", token_dtype(tokenizer))
        for index, piece in enumerate(cut(read_text(path, str(path), encoding))):
            tokens, lost = encoder.encode_text(piece, opens=index == 0)
            writer.append(tokens)
            lossy = lossy or lost
        text = Tokens(writer.shards(), tokenizer.vocab_size)
        yield Dataset(text, text, tokenizer, lossy=float(lossy))
