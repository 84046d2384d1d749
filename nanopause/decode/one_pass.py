"""A prompt and its first prediction in one pass over the weights, where a prefill and a step would take two.

Both streams go through a block alike, so the prediction can be one more token: it stands at the last one's position and
writes no keys. An edit of model.py may tell the streams apart, so this is a twin of `GPT.predict`, for unedited code.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.decode.cache import Cache, Layer, chunk_size, prefill
from nanopause.decode.twins import shallow_copy, why_not_stock
from nanopause.model import GPT, Block, FeedForward, RMSNorm
from nanopause.train_kernels import Keys, Span


def suits_one_pass(model: GPT) -> bool:
    return not (model.config.shared_ffn or model.config.pause_window or why_not_stock(model))


def without_pause(layer: Layer, new: list[Keys], span: Span) -> list[Keys]:
    return layer([Keys(k[:, :-1], v[:, :-1], window) for k, v, window, _ in new], span)


def with_pause(attend: Callable[..., Tensor], last: Span, q: Tensor, sources: list[Keys], span: Span) -> Tensor:
    return torch.cat([attend(q[:, :, :-1], sources, span), attend(q[:, :, -1:], sources, last)], dim=2)


def already_written(layer: Layer, new: list[Keys], span: Span) -> list[Keys]:
    return [ring.read() for ring in layer]


def ffn_in_place(ffn: FeedForward, x: Tensor) -> Tensor:
    return ffn.down(F.silu(ffn.gate(x), inplace=True).mul_(ffn.up(x)))


def norm_in_place(norm: RMSNorm, x: Tensor) -> Tensor:
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.size(-1)
    return (x * (mean_square + norm.eps).rsqrt()).mul_(norm.weight)


def with_fewer_copies(model: GPT) -> GPT:
    """Uncompiled on a CPU, the tensors that the norms and the FFN make in passing cost 3% of a prefill."""
    twin = shallow_copy(model)
    if model.embed.weight.is_cpu and model.dtype == torch.float32:
        for module in twin.modules():
            if isinstance(module, FeedForward):
                module.forward = partial(ffn_in_place, module)  # type: ignore[method-assign]
            elif isinstance(module, RMSNorm):
                module.forward = partial(norm_in_place, module)  # type: ignore[method-assign]
    return twin


def last_prediction(model: GPT, tokens: Tensor, cache: Cache) -> Tensor:
    """Write one chunk into the cache, and return the prediction at its end, (B, D)."""
    config, length = model.config, tokens.size(1)
    split = config.free_pause and config.state_layers > 0
    pause = config.free_pause and not split
    span = cache.advance(length)
    last = Span(span.position[-1:], span.document_start[:, -1:], masks={})
    ropes = model.ropes(torch.cat([span.position, last.position]) if pause else span.position)

    x = model.embed(tokens)[None]  # (1, B, T, D)
    if pause:
        start = x[:, :, -1:] if config.pause_from_token else torch.zeros_like(x[:, :, -1:])
        x = torch.cat([x, model.predict_embedding + start], dim=2)  # (1, B, T + 1, D)
    x = x.to(model.dtype)

    blocks: list[Block] = list(model.blocks)  # type: ignore[arg-type]
    lower = config.state_layers if split else len(blocks) - 1  # the blocks whose state is read by another
    for layer, block in enumerate(blocks[:lower]):
        write = partial(without_pause, cache.layers[layer]) if pause else cache.layers[layer]
        if pause:
            block.attn.attend = partial(with_pause, block.attn.attend, last)
        x = block(x, None, ropes[config.rotary_dim(layer)], span, write)

    state, x = x[:, :, :length], x[:, :, -1:]
    if split:
        x = model.take_over(x)
    for layer, block in enumerate(blocks[lower:], lower):
        rope = ropes[config.rotary_dim(layer)][:, :length]
        block(state[:0], state, rope, span, cache.layers[layer])  # no queries, so it makes only keys and values
        x = block(x, state[:, :, -1:], rope[:, -1:], last, partial(already_written, cache.layers[layer]))
    return model.norm(x[0, :, 0])


def prefill_and_predict(model: GPT, tokens: Tensor, cache: Cache) -> Tensor:
    """Write all the tokens into the cache, and return the logits of the next one, (B, vocab_size)."""
    *earlier, last = tokens.split(chunk_size(len(tokens)), dim=1)
    cache.reserve(cache.length + tokens.size(1))  # rings made in inference mode could not be written outside it
    with torch.inference_mode():
        for chunk in earlier:
            prefill(model, chunk, cache)
        if last.size(1) == 1:
            return model(last, cache=cache)[:, 0]
        return model.logits(last_prediction(with_fewer_copies(model), last, cache))
