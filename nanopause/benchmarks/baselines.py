"""What a user could run instead: transformers' Qwen3, the paper's two passes, and one interleaved sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nanopause.errors import require
from nanopause.model import GPT, Attention, Config
from nanopause.train_kernels import Keys, Span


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


class Qwen3Loss(torch.nn.Module):
    """fp32 master weights under autocast, with each layer and the loss compiled. It is called as our model is."""

    def __init__(self, model: Any, dtype: torch.dtype, compiled: bool) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.loss = torch.compile(self.head, dynamic=False) if compiled else self.head
        for layer in model.model.layers if compiled else ():
            layer.compile(dynamic=False)

    def head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.model.lm_head(hidden).float().flatten(0, 1), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor, span: Span) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.loss(self.model.model(tokens, use_cache=False).last_hidden_state, targets)


def swap_attention(model: GPT, leaf: Callable[..., Tensor]) -> GPT:
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = partial(leaf, module.attend)
    return model


def in_two_passes(model: GPT) -> GPT:
    """The paper's form: the state's attention, then the prediction's as cross-attention to it."""

    def two_passes(attend: Callable[..., Tensor], q: Tensor, keys: list[Keys], span: Span) -> Tensor:
        return torch.cat([attend(stream, keys, span) for stream in q.split(1)])

    return swap_attention(model, two_passes)


def interleaved(model: GPT, device: torch.device) -> GPT:
    """State and prediction alternate in one sequence of twice the length, in which only a state is a key."""
    config = model.config

    def mask_for(window: int) -> Any:
        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key % 2 == 0) & (key <= query) & (query // 2 - key // 2 < window)

        return create_block_mask(visible, None, None, 2 * config.seq_len, 2 * config.seq_len, device=device)

    masks = {window: mask_for(window) for window in {config.windows(layer)[0] for layer in range(config.n_layer)}}

    def one_sequence(attend: Callable[..., Tensor], q: Tensor, keys: list[Keys], span: Span) -> Tensor:
        streams = (x.expand(2, -1, -1, -1, -1) for x in (q, keys[0].k, keys[0].v))
        long_q, long_k, long_v = (x.permute(1, 3, 2, 0, 4).flatten(2, 3) for x in streams)  # (B, heads, 2 T, head_dim)
        y: Any = flex_attention(long_q, long_k, long_v, block_mask=masks[keys[0].window], enable_gqa=True)
        return y.unflatten(2, (-1, 2)).permute(3, 0, 2, 1, 4)[-len(q) :]

    return swap_attention(model, one_sequence)
