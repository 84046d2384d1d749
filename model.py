"""A decoder with a free pause token (arXiv 2609.03807).

Two streams run through the same weights. The *state* starts as the token's embedding and alone writes keys and
values. The *prediction* starts as one learned vector, only reads, and alone feeds the output head. They travel in one
tensor, so every matmul and norm serves both. With `free_pause` off there is one stream: a standard decoder.

The rest: grouped-query attention, QK-norm, sliding windows with a periodic full layer, rotary positions (partial in the
full layers), SwiGLU, tied embeddings and document masks.

This is the only statement of the model: training, sampling, scoring and the export all run it. Speed comes from
outside, by compiling it and by swapping the two leaves `matmul` and `attend`.

Shapes: S streams, B batch, T time, D d_model.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanopause.errors import check_keys
from nanopause.train_kernels import Cache, Keys, LayerCache, Matmul, Span, attention, chunked_mean, linear

STATE, PREDICTION, BOTH = slice(0, 1), slice(-1, None), slice(None)  # a lone stream is state and prediction at once

# Keys that change nothing until the switch. Runs that differ only in these can branch from one control.
PAUSE_KEYS = ("shared_ffn", "pause_window", "pause_from_token", "state_layers")


@dataclass(frozen=True)
class Config:
    n_layer: int = 4
    d_model: int = 128
    n_head: int = 4
    n_kv_head: int = 2
    head_dim: int = 32
    d_ffn: int = 384
    vocab_size: int = 257  # set by the data
    seq_len: int = 256  # of the training rows
    context: int = 0  # the window of the full layers; 0 means seq_len
    window: int = 64  # of the sliding layers
    full_every: int = 4  # every so many layers, one is full
    rope_fraction: float = 0.25  # the share of a head that rotates in the full layers
    rope_theta: float = 10_000.0
    rope_stretch: float = 1.0  # Llama 3.1's scaling: long waves become this many times longer
    rope_stretch_from: float = 2048.0  # the wavelength at which that begins
    rope_stretch_to: float = 8192.0  # and the one from which it applies in full
    qk_norm: bool = True
    qkv_bias: bool = False
    norm_eps: float = 1e-6
    tie_embeddings: bool = True
    free_pause: bool = False  # set by the trainer, from pause_start
    shared_ffn: bool = False  # one gated FFN call serves both streams
    pause_window: int = 0  # the prediction also reads this many keys of its own
    pause_from_token: bool = False  # the prediction starts from the token's embedding
    state_layers: int = 0  # split depth: this many blocks update the state, and the rest the prediction

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", self.context or self.seq_len)
        other_variant = self.shared_ffn or self.pause_window or self.pause_from_token
        check_keys(
            self,
            positive="n_layer d_model n_head n_kv_head head_dim d_ffn vocab_size seq_len context window full_every "
            "rope_theta rope_stretch norm_eps",
            shares="rope_fraction",
            not_negative="pause_window",
            rules={
                "n_head must be a multiple of n_kv_head": self.n_head % max(1, self.n_kv_head) == 0,
                "head_dim must be even": self.head_dim % 2 == 0,
                "rope_fraction * head_dim must be even": round(self.rope_fraction * self.head_dim, 6) % 2 == 0,
                "rope_stretch_from must be 0 to rope_stretch_to": 0 < self.rope_stretch_from < self.rope_stretch_to,
                "state_layers must be 0 (off) to n_layer - 1": 0 <= self.state_layers < max(1, self.n_layer),
                "state_layers does not combine with shared_ffn, pause_window or pause_from_token": not (
                    self.state_layers and other_variant
                ),
            },
        )

    def is_full(self, layer: int) -> bool:
        return (layer + 1) % self.full_every == 0

    def windows(self, layer: int) -> list[int]:
        """How far back a layer reads: in the state's keys and, with `pause_window`, in the prediction's."""
        state = self.context if self.is_full(layer) else min(self.window, self.context)
        return [state, min(self.pause_window, self.context)] if self.free_pause and self.pause_window else [state]

    def rotary_dim(self, layer: int) -> int:
        return round(self.rope_fraction * self.head_dim) if self.is_full(layer) else self.head_dim


class Linear(nn.Linear):
    def __init__(self, cols: int, rows: int, gain: float = 1.0, bias: bool = False) -> None:
        self.std = gain * cols**-0.5
        super().__init__(cols, rows, bias)
        self.matmul: Matmul = linear  # fp8, or the decoder's packed weights, go in here

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def rotary_table(position: Tensor, dim: int, config: Config) -> Tensor:
    frequency = config.rope_theta ** (-torch.arange(0, dim, 2, device=position.device) / dim)
    if config.rope_stretch != 1:
        slow, fast = 2 * torch.pi / config.rope_stretch_to, 2 * torch.pi / config.rope_stretch_from
        kept = ((frequency - slow) / (fast - slow)).clamp(0, 1)
        frequency = torch.lerp(frequency / config.rope_stretch, frequency, kept)
    angle = position[:, None, None] * frequency
    return torch.stack([angle.cos(), angle.sin()])  # (2, T, 1, dim / 2)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each head's first `dim` channels, c paired with c + dim / 2. x is (S, B, T, heads, head_dim)."""
    cos, sin, half = rope[0], rope[1], rope.size(-1)
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.head_dim, self.windows = config.head_dim, config.windows(layer)
        self.q = Linear(config.d_model, config.n_head * config.head_dim, bias=config.qkv_bias)
        self.k = Linear(config.d_model, config.n_kv_head * config.head_dim, bias=config.qkv_bias)
        self.v = Linear(config.d_model, config.n_kv_head * config.head_dim, bias=config.qkv_bias)
        self.o = Linear(config.n_head * config.head_dim, config.d_model, gain=(2 * config.n_layer) ** -0.5)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.attend = attention  # FlashAttention goes in here

    def forward(self, x: Tensor, state: Tensor, rope: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        """Every stream of x makes queries. Only the state makes keys and values."""
        heads = (-1, self.head_dim)
        q = rotate(self.q_norm(self.q(x).unflatten(-1, heads)), rope)  # (S, B, T, n_head, head_dim)
        k = rotate(self.k_norm(self.k(state).unflatten(-1, heads)), rope)  # (1, B, T, n_kv_head, head_dim)
        v = self.v(state).unflatten(-1, heads)
        keys = [Keys(*source) for source in zip(k.unbind(), v.unbind(), self.windows, strict=True)]
        if cache is not None:
            keys = cache(keys, span)
        if len(keys) == len(q) == 2:  # pause_window: the prediction reads keys of its own too, and the state does not
            y = torch.cat([self.attend(q[STATE], keys[:1], span), self.attend(q[PREDICTION], keys, span)])
        else:
            y = self.attend(q, keys, span)  # one call for both streams: the prediction is just more query heads
        return self.o(y.flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = Linear(config.d_model, config.d_ffn)
        self.up = Linear(config.d_model, config.d_ffn)
        self.down = Linear(config.d_ffn, config.d_model, gain=(2 * config.n_layer) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mix(nn.Module):
    """The shared FFN: one call on a gated blend of the streams, from which each takes a gated share."""

    def __init__(self, config: Config, last: bool) -> None:
        super().__init__()
        self.pool = Linear(2 * config.d_model, 1, gain=0)
        self.state = None if last else Linear(config.d_model, 1, gain=0)  # the last state goes nowhere
        self.predict = Linear(config.d_model, 1, gain=0)

    def forward(self, x: Tensor, ffn: nn.Module) -> Tensor:
        a, p = x
        g = self.pool(torch.cat([a, p], dim=-1)).sigmoid()
        shares = [self.state(a), self.predict(p)] if self.state else [self.predict(p)]
        return torch.stack(shares).sigmoid() * ffn(g * a + (1 - g) * p)


class Block(nn.Module):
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

    def forward(self, x: Tensor, state: Tensor | None, rope: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        """x is (S, B, T, D). The state is its first stream, unless split depth has set it aside as `state`."""
        h = self.attn_norm(x)
        state = h[self.writers] if state is None else self.attn_norm(state)
        x = x[self.readers] + self.attn(h[self.readers], state, rope, span, cache)
        if self.mix:
            return x[self.outputs] + self.mix(self.ffn_norm(x), self.ffn)
        return x + self.ffn(self.ffn_norm(x))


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
        self.matmul: Matmul = linear  # of a tied head
        self.mean_loss = chunked_mean  # the fast path compiles its chunks
        if config.free_pause:
            std = 0.0 if config.pause_from_token or config.state_layers else 0.02
            self.predict_embedding = nn.Parameter(nn.init.normal_(torch.empty(config.d_model), std=std))

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, span: Span | None = None, cache: Cache | None = None
    ) -> Tensor:
        """The mean loss on `targets`, or without them the logits, (B, T, vocab_size)."""
        prediction = self.predict(tokens, span, cache)
        if targets is None:
            return self.logits(prediction)
        return self.mean_loss(self.losses, prediction, targets, self.parameters(), self.config.vocab_size)

    def predict(
        self, tokens: Tensor, span: Span | None = None, cache: Cache | None = None, state_only: bool = False
    ) -> Tensor:
        """The prediction at each token, (B, T, D). `span` marks packed documents; without it a row is one document.

        Nothing reads a past prediction, so filling a cache takes the state only, and the pause is free.
        """
        config = self.config
        if span is None:
            span = cache.advance(tokens.size(1)) if cache else Span.of_rows(tokens)
        ropes = self.ropes(span.position)

        x = self.embed(tokens)[None]  # the state
        if config.free_pause and not config.state_layers and not state_only:
            p = self.predict_embedding + x if config.pause_from_token else self.predict_embedding.expand_as(x)
            x = torch.cat([x, p])  # (S, B, T, D)
        x, state = x.to(self.dtype), None

        for layer, block in enumerate(self.blocks):
            if config.free_pause and 0 < layer == config.state_layers:  # split depth: the state is finished
                state = x
                x = x[:0] if state_only else self.take_over(state)
            x = block(x, state, ropes[config.rotary_dim(layer)], span, cache.layers[layer] if cache else None)
        return self.norm(x.squeeze(0))  # the last block returns the prediction alone

    def ropes(self, position: Tensor) -> dict[int, Tensor]:
        """A rotary table for each width that the layers use."""
        dims = {self.config.rotary_dim(layer) for layer in range(self.config.n_layer)}
        return {dim: rotary_table(position, dim, self.config) for dim in dims}

    def take_over(self, state: Tensor) -> Tensor:
        """Split depth's prediction starts from the finished state."""
        return state + self.predict_embedding.to(state.dtype)

    def logits(self, prediction: Tensor) -> Tensor:
        """The only place where the head is applied."""
        return self.head(prediction) if self.head else self.matmul(prediction, self.embed.weight)

    def losses(self, prediction: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss, for a chunk of tokens. A target of -1 scores 0."""
        return F.cross_entropy(self.logits(prediction).float(), targets, reduction="none", ignore_index=-1)
