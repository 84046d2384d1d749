"""Loss and bits per byte. The trainer and eval.py both call this, so their figures agree."""

import math
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from data.loader import validation_rows
from data.shards import Tokens
from data.tokenizer import Tokenizer
from model import GPT
from ranks import gather, rank, world_size
from train_kernels import as_batch


class Score(NamedTuple):
    loss: float  # nats a token
    bpb: float  # bits a byte, with end-of-text targets left out
    tokens: int


@torch.no_grad()
def score_tokens(model: GPT, tokens: Tokens, tokenizer: Tokenizer, limit: int, rows: int, bar: bool = False) -> Score:
    """The first `limit` targets, each once, in consecutive rows of seq_len: the same at any `rows` or world size."""
    seq_len, device = model.config.seq_len, model.embed.weight.device
    count = min(limit, len(tokens) - 1)
    model.eval()
    sums = np.zeros(3)  # nats, nats on text, bytes
    firsts = range(rank() * rows, math.ceil(count / seq_len), world_size() * rows)
    for first in tqdm(firsts, unit=" batches", leave=False, disable=None if bar and rank() == 0 else True):
        batch = validation_rows(tokens, seq_len, count, first, rows)
        inputs, targets, span = as_batch(torch.from_numpy(batch), tokenizer.eot, device)
        losses = model.loss.each(model.predict(inputs, span), model.head_weight, targets).cpu().double().numpy()
        text = (batch[:, 1:] >= 0) & (batch[:, 1:] != tokenizer.eot)
        sums += losses.sum(), losses[text].sum(), tokenizer.byte_counts[batch[:, 1:][text]].sum()
    nats, text_nats, size = np.sum(gather(sums), axis=0).tolist()
    return Score(nats / count, text_nats / (math.log(2) * max(size, 1)), count)
