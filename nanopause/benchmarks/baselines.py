"""What a user could run instead: transformers' Qwen3, the paper's two passes, and one interleaved sequence."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nanopause.errors import require
from nanopause.model import BOTH, GPT, Attention, Block, Config, rotate
from nanopause.train_kernels import Span


def qwen3(config: Config, device: torch.device, sliding: bool, positions: int) -> Any:
    """The same shape, with no pause. A window takes its SDPA off the fused causal kernel: all-full can be faster."""
    transformers = require("transformers", "bench")
    kinds = [
        "sliding_attention" if sliding and not config.is_full(i) else "full_attention" for i in range(config.n_layer)
    ]
    theirs = transformers.Qwen3Config(
        vocab_size=config.vocab_size + -config.vocab_size % 128,  # padded, as ours is in the loss
        hidden_size=config.d_model,
        intermediate_size=config.d_ffn,
        num_hidden_layers=config.n_layer,
        num_attention_heads=config.n_head,
        num_key_value_heads=config.n_kv_head,
        head_dim=config.head_dim,
        max_position_embeddings=positions,
        tie_word_embeddings=config.tie_embeddings,
        layer_types=kinds,
        use_sliding_window=sliding,
        sliding_window=config.window,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(theirs, attn_implementation="sdpa")


def qwen3_loss(model: Any, dtype: torch.dtype, compiled: bool) -> Callable[..., Tensor]:
    """fp32 master weights under autocast, with each layer and the loss compiled if ours are."""

    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float().flatten(0, 1), targets.flatten())

    for layer in model.model.layers if compiled else ():
        layer.compile(dynamic=False)
    head_loss = torch.compile(head, dynamic=False) if compiled else head

    def loss(tokens: Tensor, targets: Tensor, span: Span) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return head_loss(model.model(tokens, use_cache=False).last_hidden_state, targets)

    return loss


def two_pass_block(self: Block, x: Any, rope: Tensor, span: Span, rings: None) -> list[Tensor]:
    """The state's pass, then the prediction's as cross-attention to it. The streams stay apart between blocks."""
    streams = [stream[None] for stream in x]
    q, k, v = self.attn.project(streams[0], self.attn_norm, BOTH, BOTH)
    outputs = []
    for stream, queries in list(zip(streams, [q, self.attn.q(self.attn_norm(streams[1]))], strict=True))[self.outputs]:
        stream = self.attn.o.add_to(stream, self.attn(queries, k, v, rope, span, None))
        outputs.append(self.ffn.down.add_to(stream, self.ffn.hidden(stream, self.ffn_norm))[0])
    return outputs


def in_two_passes(model: GPT) -> GPT:
    for block in model.blocks:
        block.forward = MethodType(two_pass_block, block)  # type: ignore[method-assign]
    return model


def interleaved_attention(mask: Any, self: Attention, q: Tensor, k: Tensor, v: Tensor, rope: Tensor, *_: Any) -> Tensor:
    q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in (q, k, v))
    q, k = rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope)
    q, k, v = (x.permute(1, 3, 2, 0, 4).flatten(2, 3) for x in (q, k, v))  # (B, heads, 2 T, head_dim)
    y: Any = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    return y.unflatten(2, (-1, 2)).permute(3, 0, 2, 1, 4).flatten(3)


def interleaved(model: GPT, device: torch.device) -> GPT:
    """State and prediction alternate in one sequence of twice the length, in which only a state is a key."""

    def mask_for(window: int) -> Any:
        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key % 2 == 0) & (key <= query) & (query // 2 - key // 2 < window)

        return create_block_mask(visible, None, None, 2 * model.config.seq_len, 2 * model.config.seq_len, device=device)

    blocks: Any = model.blocks
    masks = {window: mask_for(window) for window in {block.attn.windows[0] for block in blocks}}
    for block in blocks:
        block.readers = block.writers = BOTH
        block.attn.forward = partial(interleaved_attention, masks[block.attn.windows[0]], block.attn)
    return model
