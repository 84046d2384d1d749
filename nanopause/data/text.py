"""A text file as a data set, to score a model on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path

from nanopause.data.chunks import cut, text_documents
from nanopause.data.dataset import Dataset
from nanopause.data.encode import Encoder
from nanopause.data.readers import Reading, kind_of, read_text
from nanopause.data.shards import ShardWriter, Tokens, token_dtype
from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import UserError


@contextmanager
def text_dataset(path: Path, tokenizer: Tokenizer, encoding: str = "utf-8") -> Iterator[Dataset]:
    """The file's documents, in order, are the validation set. Its `caveat` says if the tokenizer lost text."""
    if kind_of(path.name) != "text":
        raise UserError(f"{path} is not plain text: give it to prepare.py as --val, and pass --data here")
    encoder, lossy = Encoder(tokenizer, Reading()), []
    with tempfile.TemporaryDirectory() as scratch:
        writer = ShardWriter(Path(scratch), "val", token_dtype(tokenizer))
        for document in text_documents(read_text(path, str(path), encoding), encoder.how.separator):
            for index, piece in enumerate(dropwhile(str.isspace, cut(document))):
                tokens, lost = encoder.encode_text(piece, opens=index == 0)
                writer.append(tokens)
                if index == 0:
                    lossy.append(False)
                lossy[-1] |= lost
        text = Tokens(writer.shards(), tokenizer.vocab_size)
        yield Dataset(text, text, tokenizer, lossy=sum(lossy) / max(1, len(lossy)))
