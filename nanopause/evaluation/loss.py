"""Loss and bits per byte. The trainer and eval.py both call this, so their figures agree."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from nanopause.data.dataset import Dataset
from nanopause.data.loader import Rows, validation_rows
from nanopause.devices.batches import on_device
from nanopause.devices.ranks import gather, rank, world_size
from nanopause.model import GPT
from nanopause.train_kernels import chunked_losses

# A piece is the part of a document that lies in one row. Documents are numbered by their order, from 0.
PIECE = np.dtype([("row", "<i8"), ("document", "<i8"), ("tokens", "<i8"), ("nats", "<f8")])


class Score(NamedTuple):
    loss: float  # nats a token
    bpb: float  # bits a byte, without the targets that have no text, such as end-of-text
    tokens: int
    pieces: np.ndarray  # of PIECE, in order


@torch.no_grad()
def token_losses(
    model: GPT, data: Dataset, limit: int, micro_batch: int, bar: bool = False
) -> Iterator[tuple[int, Rows, np.ndarray]]:
    """This rank's batches of the first `limit` validation targets: the first row's number, the rows, their losses."""
    seq_len, device = model.config.seq_len, model.embed.weight.device
    count = min(limit, len(data.val) - 1)
    micro_batch = min(micro_batch, math.ceil(count / seq_len))  # a short text is not padded to a whole batch
    model.eval()
    firsts = range(rank() * micro_batch, math.ceil(count / seq_len), world_size() * micro_batch)
    for first in tqdm(firsts, unit=" batches", leave=False, disable=None if bar and rank() == 0 else True):
        rows = validation_rows(data, seq_len, count, first, micro_batch)
        inputs, targets, span = on_device(rows, device)
        losses = chunked_losses(model.losses, model.predict(inputs, span), targets, model.config.vocab_size)
        yield first, rows, losses.cpu().double().numpy()


def pieces_of(first: int, rows: Rows, losses: np.ndarray) -> np.ndarray:
    """A batch's pieces. `document` is 1 where a piece opens one, since only the whole set can number them."""
    seq_len = losses.shape[1]
    starts = np.flatnonzero(rows.opens | (np.arange(seq_len) == 0))
    pieces = np.empty(len(starts), PIECE)
    pieces["row"] = first + starts // seq_len
    pieces["document"] = rows.opens.ravel()[starts]
    pieces["tokens"] = np.add.reduceat((rows.targets >= 0).ravel().astype(np.int64), starts)
    pieces["nats"] = np.add.reduceat(losses.ravel(), starts)
    return pieces


def score_tokens(model: GPT, data: Dataset, limit: int, micro_batch: int, bar: bool = False) -> Score:
    """The first `limit` validation targets, each once, in rows of seq_len: the same at any batch or world size."""
    found, text_nats, size = [np.empty(0, PIECE)], 0.0, 0
    for first, rows, losses in token_losses(model, data, limit, micro_batch, bar):
        found.append(pieces_of(first, rows, losses))
        text = (rows.targets >= 0) & (data.tokenizer.byte_counts[rows.targets] > 0)
        text_nats += losses[text].sum()
        size += data.tokenizer.count_bytes(rows.targets.clip(min=0), rows.opens)[text].sum()
    text_nats, size = np.sum(gather((text_nats, size)), axis=0).tolist()

    pieces = np.concatenate(gather(np.concatenate(found)))
    pieces = pieces[np.argsort(pieces["row"], kind="stable")]
    pieces["document"] = pieces["document"].cumsum() - pieces["document"][0]
    pieces = pieces[pieces["tokens"] > 0]
    count = int(pieces["tokens"].sum())
    return Score(float(pieces["nats"].sum()) / max(count, 1), text_nats / (math.log(2) * max(size, 1)), count, pieces)
