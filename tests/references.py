"""The model written out slowly from its equations. Nothing here calls the code under test."""

import torch
import torch.nn.functional as F


class Equations:
    def __init__(self, model, tokens, eot):
        self.c, self.w, self.tokens = model.config, dict(model.named_parameters()), tokens
        self.document = (tokens == eot).cumsum(1)
        self.time = torch.arange(tokens.size(1))

    def weight(self, name):
        return self.w[f"blocks.{self.layer}.{name}.weight"]

    def linear(self, name, x):
        return x @ self.weight(name).T + self.w.get(f"blocks.{self.layer}.{name}.bias", 0)

    def norm(self, gain, x):
        return x / (x.square().mean(-1, keepdim=True) + self.c.norm_eps).sqrt() * gain

    def heads(self, name, x, time):
        c = self.c
        y = self.linear(f"attn.{name}", self.norm(self.weight("attn_norm"), x)).unflatten(-1, (-1, c.head_dim))
        if name == "v":
            return y
        y = self.norm(self.weight(f"attn.{name}_norm"), y) if c.qk_norm else y
        r, channels = int(c.rope_fraction * c.head_dim) if self.full else c.head_dim, list(y.unbind(-1))
        for i in range(r // 2):
            angle = (time * c.rope_theta ** (-2 * i / r))[:, None]
            a, b = channels[i], channels[i + r // 2]
            channels[i], channels[i + r // 2] = a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()
        return torch.stack(channels, -1)

    def visible(self, window):
        distance = self.time[:, None] - self.time
        return (
            (distance >= 0)
            & (distance < min(window, self.c.context))
            & (self.document[:, :, None] == self.document[:, None])
        )

    def attend(self, x, source, mask, x_time, source_time):
        c, outputs = self.c, []
        q, k, v = self.heads("q", x, x_time), self.heads("k", source, source_time), self.heads("v", source, source_time)
        for h in range(c.n_head):
            g = h // (c.n_head // c.n_kv_head)
            scores = (q[:, :, h] @ k[:, :, g].mT * c.head_dim**-0.5).masked_fill(~mask, -torch.inf)
            outputs.append(scores.softmax(-1) @ v[:, :, g])
        return x + self.linear("attn.o", torch.cat(outputs, -1))

    def ffn(self, x):
        return self.linear("ffn.down", F.silu(self.linear("ffn.gate", x)) * self.linear("ffn.up", x))

    def feed_forward(self, a, p):
        a_bar, p_bar = (self.norm(self.weight("ffn_norm"), x) for x in (a, p))
        if not (self.c.free_pause and self.c.shared_ffn):
            return a + self.ffn(a_bar), p + self.ffn(p_bar)
        g = self.linear("mix.pool", torch.cat([a_bar, p_bar], -1)).sigmoid()
        f = self.ffn(g * a_bar + (1 - g) * p_bar)
        if self.layer < self.c.n_layer - 1:
            a = a + self.linear("mix.state", a_bar).sigmoid() * f
        return a, p + self.linear("mix.predict", p_bar).sigmoid() * f

    def two_passes(self, a, p, state, own):
        t = self.time
        both = torch.cat([a, p], 1), torch.cat([state, own], 2), t, t.repeat(2)
        return self.attend(a, a, state, t, t), self.attend(p, *both)

    def interleaved(self, a, p, state, own):
        x, t = torch.stack([a, p], 2).flatten(1, 2), self.time.repeat_interleave(2)
        mask = torch.zeros(len(a), len(t), len(t), dtype=torch.bool)
        mask[:, 0::2, 0::2], mask[:, 1::2, 0::2], mask[:, 1::2, 1::2] = state, state, own
        x = self.attend(x, x, mask, t, t)
        return x[:, 0::2], x[:, 1::2]

    def logits(self, form):
        c = self.c
        a = p = self.w["embed.weight"][self.tokens]
        if c.free_pause:
            p = self.w["predict_embedding"] + a * c.pause_from_token
        for self.layer in range(c.n_layer):
            self.full = (self.layer + 1) % c.full_every == 0
            masks = self.visible(c.context if self.full else c.window), self.visible(c.pause_window * c.free_pause)
            split = c.state_layers * c.free_pause
            if split and self.layer == split:
                p = a + self.w["predict_embedding"]
            updated, p = self.feed_forward(*getattr(self, form)(a, p, *masks))
            a = a if 0 < split <= self.layer else updated
        return (
            self.norm(self.w["norm.weight"], p if c.free_pause else a)
            @ self.w.get("head.weight", self.w["embed.weight"]).T
        )
