"""A decoder with a free pause token (arXiv 2609.03807).

Two streams run through the same weights. The *state* starts as the token's embedding and alone writes keys and
values. The *prediction* starts as one learned vector, only reads, and alone feeds the output head. They travel in one
tensor, so every matmul and norm serves both, and attention sees the prediction as extra query heads. With
`free_pause` off there is one stream, and this is a standard decoder.

The rest: grouped-query attention, QK-norm, sliding windows with a periodic full layer, rotary positions (partial in the
full layers), SwiGLU, tied embeddings, document masks and no biases.

Shapes: S streams, B batch, T time, D d_model.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanopause.errors import UserError
from nanopause.train_kernels import HeadLoss, Keys, Matmul, Span, attention, linear

STATE, PREDICTION, BOTH = slice(0, 1), slice(-1, None), slice(None)  # a lone stream is state and prediction at once

# Keys that change nothing until the switch. Runs that differ only in these can branch from one control.
PAUSE_KEYS = ("shared_ffn", "pause_window", "pause_from_token")


@dataclass(frozen=True)
class Config:
    n_layer: int = 4
    d_model: int = 128
    n_head: int = 4
    n_kv_head: int = 2
    head_dim: int = 32
    d_ffn: int = 384
    vocab_size: int = 257  # set by the data
    seq_len: int = 256  # the training length, and the window of the full layers
    window: int = 64  # of the sliding layers
    full_every: int = 4  # every so many layers, one is full
    rope_fraction: float = 0.25  # the share of a head that rotates in the full layers
    rope_theta: float = 10_000.0
    qk_norm: bool = True
    norm_eps: float = 1e-6
    tie_embeddings: bool = True
    free_pause: bool = False  # set by the trainer, from pause_start
    shared_ffn: bool = False  # one gated FFN call serves both streams
    pause_window: int = 0  # the prediction also reads this many keys of its own
    pause_from_token: bool = False  # the prediction starts from the token's embedding

    def __post_init__(self) -> None:
        positive = ["n_layer", "d_model", "n_head", "n_kv_head", "head_dim", "d_ffn", "vocab_size", "seq_len"]
        positive += ["window", "full_every", "rope_theta", "norm_eps"]
        problems = [f"{key} must be above 0" for key in positive if getattr(self, key) <= 0]
        problems += [f"{key} must not be negative" for key in ("rope_fraction", "pause_window") if vars(self)[key] < 0]
        if self.n_kv_head > 0 and self.n_head % self.n_kv_head:
            problems.append(f"n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}")
        if self.head_dim % 2 or self.rope_fraction > 1 or round(self.rope_fraction * self.head_dim, 6) % 2:
            problems.append("head_dim and rope_fraction * head_dim must be even, with rope_fraction at most 1")
        if problems:
            raise UserError("; ".join(problems))

    def windows(self, layer: int) -> list[int]:
        """How far back a layer reads: in the state's keys and, with `pause_window`, in the prediction's."""
        state = self.seq_len if self.is_full(layer) else min(self.window, self.seq_len)
        return [state, min(self.pause_window, self.seq_len)] if self.free_pause and self.pause_window else [state]

    def is_full(self, layer: int) -> bool:
        return (layer + 1) % self.full_every == 0

    def rotary_dim(self, layer: int) -> int:
        return round(self.rope_fraction * self.head_dim) if self.is_full(layer) else self.head_dim

    def flops_per_token(self) -> float:
        """Forward and backward, without document masks, and with every block counted for both streams."""
        streams = 2 if self.free_pause else 1
        q, kv = self.n_head * self.head_dim, self.n_kv_head * self.head_dim
        weights, keys = self.vocab_size * self.d_model, 0.0
        for layer in range(self.n_layer):
            reach = [w - w * w / (2 * self.seq_len) for w in self.windows(layer)]  # the mean number of keys read
            keys += streams * reach[0] + sum(reach[1:])
            weights += 2 * self.d_model * (streams * q + len(reach) * kv)
            weights += 3 * self.d_model * self.d_ffn * (1 if self.shared_ffn else streams)
        return 6 * weights + 12 * q * keys


class Linear(nn.Module):
    def __init__(self, cols: int, rows: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(rows, cols), std=gain * cols**-0.5))
        self.matmul: Matmul = linear  # fp8 goes in here

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(x, self.weight)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual + self(x)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def rotary_table(position: Tensor, dim: int, theta: float) -> Tensor:
    angle = position[:, None] * theta ** (-torch.arange(0, dim, 2, device=position.device) / dim)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos, cos, -sin, sin], dim=1).unflatten(1, (2, 1, 2))  # (T, cos or sin, 1, half, dim / 2)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each head's first `dim` channels, c paired with c + dim / 2. x is (S, B, T, heads, head_dim)."""
    dim = 2 * rope.size(-1)
    halves = x[..., :dim].unflatten(-1, (2, dim // 2))
    turned = (halves * rope[:, 0] + halves.flip(-2) * rope[:, 1]).flatten(-2).to(x.dtype)
    return turned if dim == x.size(-1) else torch.cat([turned, x[..., dim:]], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.n_kv_head, self.head_dim, self.windows = config.n_kv_head, config.head_dim, config.windows(layer)
        self.backend = "sdpa"
        self.q = Linear(config.d_model, config.n_head * config.head_dim)
        self.k = Linear(config.d_model, config.n_kv_head * config.head_dim)
        self.v = Linear(config.d_model, config.n_kv_head * config.head_dim)
        self.o = Linear(config.n_head * config.head_dim, config.d_model, gain=(2 * config.n_layer) ** -0.5)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def project(self, x: Tensor, norm: RMSNorm, readers: slice, writers: slice) -> list[Tensor]:
        """Queries from the streams that read, keys and values from those that write."""
        x = norm(x)
        return [self.q(x[readers]), self.k(x[writers]), self.v(x[writers])]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor, span: Span, rings: list[Any] | None) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in (q, k, v))  # (S, B, T, heads, head_dim)
        q, k = rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope)
        keys = [Keys(k[stream], v[stream], window) for stream, window in enumerate(self.windows)]
        if rings:
            keys = [ring.update(new, span) for ring, new in zip(rings, keys, strict=True)]
        if len(keys) == 1:
            return self.read(q, keys, span)
        # pause_window: the prediction reads its own keys too. The state, where it still reads, does not.
        state = [self.read(q[STATE], keys[:1], span)] if len(q) == 2 else []
        return torch.cat([*state, self.read(q[PREDICTION], keys, span)])

    def read(self, q: Tensor, keys: list[Keys], span: Span) -> Tensor:
        """The streams share keys, values and mask, so one call serves both: a stream is just more query heads."""
        q = q.unflatten(3, (self.n_kv_head, -1)).movedim(0, 3)  # (B, T, n_kv_head, S, group, head_dim)
        y = attention(q.flatten(3, 4), keys, span, self.backend)
        return y.unflatten(3, q.shape[3:5]).movedim(3, 0).flatten(3)  # (S, B, T, n_head * head_dim)


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = Linear(config.d_model, config.d_ffn)
        self.up = Linear(config.d_model, config.d_ffn)
        self.down = Linear(config.d_ffn, config.d_model, gain=(2 * config.n_layer) ** -0.5)

    def hidden(self, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
        x = norm(x) if norm else x
        return F.silu(self.gate(x)) * self.up(x)


class Mix(nn.Module):
    """The gates of the shared FFN: one blends the streams into its input, and one a stream takes from its output."""

    def __init__(self, config: Config, last: bool) -> None:
        super().__init__()
        self.pool = Linear(2 * config.d_model, 1, gain=0)
        self.state = None if last else Linear(config.d_model, 1, gain=0)  # the last state goes nowhere
        self.predict = Linear(config.d_model, 1, gain=0)

    def forward(self, x: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        a, p = norm(x)
        g = self.pool(torch.cat([a, p], dim=-1)).sigmoid()
        takes = [self.state(a), self.predict(p)] if self.state else [self.predict(p)]
        return g * a + (1 - g) * p, torch.stack(takes).sigmoid()


class Block(nn.Module):
    """Decoding swaps `project`, `attn`, `add_to`, `hidden` and `mix` for one fused kernel each, where they agree."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        last = layer == config.n_layer - 1
        self.attn_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attn = Attention(config, layer)
        self.ffn_norm = RMSNorm(config.d_model, config.norm_eps)
        self.ffn = FeedForward(config)
        self.mix = Mix(config, last) if config.free_pause and config.shared_ffn else None
        self.writers = BOTH if config.free_pause and config.pause_window else STATE
        self.outputs = PREDICTION if last else BOTH  # the last state has done its job once its keys are written
        self.readers = BOTH if self.mix else self.outputs

    def forward(self, x: Tensor, rope: Tensor, span: Span, rings: list[Any] | None) -> Tensor:  # x is (S, B, T, D)
        q, k, v = self.attn.project(x, self.attn_norm, self.readers, self.writers)
        x = self.attn.o.add_to(x[self.readers], self.attn(q, k, v, rope, span, rings))
        if self.mix is None:
            return self.ffn.down.add_to(x, self.ffn.hidden(x, self.ffn_norm))
        blend, takes = self.mix(x, self.ffn_norm)
        return x[self.outputs].addcmul(takes, self.ffn.down(self.ffn.hidden(blend)))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.dtype = torch.float32  # of the activations
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.head = None if config.tie_embeddings else Linear(config.d_model, config.vocab_size)
        self.loss = HeadLoss()
        if config.free_pause:
            std = 0.0 if config.pause_from_token else 0.02
            self.predict_embedding = nn.Parameter(nn.init.normal_(torch.empty(config.d_model), std=std))

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embed).weight

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, span: Span | None = None, cache: Any | None = None
    ) -> Tensor:
        """The mean loss on `targets`, or without them the logits, (B, T, vocab_size)."""
        prediction = self.predict(tokens, span, cache)
        if targets is None:
            return linear(prediction, self.head_weight)
        return self.loss.mean(prediction, self.head_weight, targets)

    def predict(self, tokens: Tensor, span: Span | None = None, cache: Any | None = None, pause: bool = True) -> Tensor:
        """The prediction at each token, (B, T, D). `span` marks packed documents; without it a row is one document."""
        config = self.config
        if cache is not None:
            span = cache.advance(tokens.size(1))
        elif span is None:
            span = Span(torch.arange(tokens.size(1), device=tokens.device), torch.zeros_like(tokens))

        x = self.embed(tokens)[None]  # the state
        if config.free_pause and pause:
            p = self.predict_embedding + x if config.pause_from_token else self.predict_embedding.expand_as(x)
            x = torch.cat([x, p])  # (S, B, T, D)
        x = x.to(self.dtype)

        dims = [config.rotary_dim(layer) for layer in range(config.n_layer)]
        ropes = {dim: rotary_table(span.position, dim, config.rope_theta) for dim in set(dims)}
        for layer, block in enumerate(self.blocks):
            x = block(x, ropes[dims[layer]], span, cache.rings[layer] if cache else None)
        return self.norm(x[-1])

    def prefill(self, tokens: Tensor, cache: Any) -> None:
        """Write tokens into the cache, in chunks of bounded size. The state does that alone, so the pause is free."""
        later_tokens_need_it = self.config.shared_ffn or self.config.pause_window > 0
        chunk = max(32, min(1024, 8192 // len(tokens)))
        for start in range(0, tokens.size(1), chunk):
            self.predict(tokens[:, start : start + chunk], cache=cache, pause=later_tokens_need_it)

    def new_cache(self, batch: int) -> Any:
        from nanopause.decode.cache import Cache

        empty = self.embed.weight.new_zeros(batch, self.config.n_kv_head, 0, self.config.head_dim, dtype=self.dtype)
        return Cache([self.config.windows(layer) for layer in range(self.config.n_layer)], empty)

    def for_inference(self, dtype: torch.dtype) -> "GPT":
        """Drop the fp32 master weights."""
        self.dtype = dtype
        return self.eval().requires_grad_(False).to(dtype)

    def switched(self, free_pause: bool) -> "GPT":
        """A model on these same weights, with the pause on or off. Tensors that only it has are newly drawn."""
        model = GPT(replace(self.config, free_pause=free_pause))
        model.load_state_dict(self.state_dict(keep_vars=True), strict=False, assign=True)
        return model.to(self.embed.weight.device)
