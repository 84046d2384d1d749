"""A small record of what a model computes, to tell an edit that changes its function from one that does not."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nanopause.model import GPT, Config
from nanopause.runs.tensors import Tensors
from nanopause.train_kernels import Span

# Relative errors. Rounding gives under 1e-5, and more at far positions, whose rotary angles magnify it.
TOLERANCES = {"near": 1e-4, "far": 2e-3}


@contextmanager
def true_fp32() -> Iterator[None]:
    """A fork may have turned TF32 on."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def positions(config: Config) -> dict[str, list[int]]:
    """A stretch of text, and a few positions that lie on both sides of the window's edge and across the row."""
    length = min(config.seq_len, 8192)
    edge = [config.window - 1, config.window, config.window + 1]
    far = {0, 1, *edge, *range(0, length, max(1, length // 12)), length - 1}
    return dict(near=list(range(min(length, 24))), far=sorted(position for position in far if position < length))


def summary(logits: Tensor) -> Tensor:
    some = logits[:, :: max(1, logits.size(1) // 8)]
    return torch.cat([some, logits.amax(dim=1, keepdim=True), logits.amin(dim=1, keepdim=True)], dim=1)


@torch.no_grad()
def probe(model: GPT) -> Tensors:
    """Of a plain model in fp32."""
    device, found = model.embed.weight.device, {}
    for name, places in positions(model.config).items():
        position = torch.tensor(places, device=device)
        tokens = (position[None] * 7919 + 13) % model.config.vocab_size
        second_document = (position[None] >= 6) * 6 if name == "near" else torch.zeros_like(tokens)
        with true_fp32():
            prediction = model.eval().predict(tokens, Span(position, second_document))[0]
            # A cap on the logits shows only on large ones, which a young model does not have.
            found[name] = summary(model.logits(prediction))
            found[f"{name}, magnified"] = summary(model.logits(30 * prediction))
    return {name: values.float().cpu() for name, values in found.items()}


def agree(one: Tensors, other: Tensors) -> bool:
    for name, values in one.items():
        if values.shape != other[name].shape:
            return False
        values, others = (x.nan_to_num(0, 0, 0) for x in (values, other[name]))  # a fork may mask logits
        if (values - others).norm() > TOLERANCES[name.partition(",")[0]] * values.norm():
            return False
    return True
