"""Edits as a user would make them: for each file, pairs of the old text and the new. "" is the file's end."""

HEAD = "return self.head(prediction) if self.head else self.matmul(prediction, self.embed.weight)"
FFN = "return self.down(F.silu(self.gate(x)) * self.up(x))"
FFN_PARTS = "        self.gate = Linear(config.d_model, config.d_ffn)\n"
GPT_PARTS = "        self.norm = RMSNorm(config.d_model, config.norm_eps)\n"
OUTPUT = "return self.o(y.flatten(-2))"
ADAM = "torch.optim.AdamW(others, settings.adam_lr, betas=(0.9, 0.95), weight_decay=0, fused=True),"


def in_model(*pairs):
    return {"model.py": list(pairs)}


def ffn(parts, body):
    return in_model((FFN_PARTS, FFN_PARTS + "".join(f"        {line}\n" for line in parts)), (FFN, body))


SOUND = {
    "soft cap": in_model((HEAD, f"return 2 * torch.tanh(({HEAD[7:]}) / 2)")),
    "logit scale": in_model(
        (GPT_PARTS, GPT_PARTS + "        self.scale = nn.Parameter(torch.full((1,), 3.0))\n"),
        (HEAD, f"return self.scale * ({HEAD[7:]})"),
    ),
    "dropout": ffn(["self.drop = nn.Dropout(0.2)"], f"return self.drop({FFN[7:]})"),
    "relu squared": in_model((FFN_PARTS, ""), (FFN, "return self.down(F.relu(self.up(x)).square())")),
    "output gate": in_model(
        (
            "        self.attend =",
            "        self.g = nn.Linear(config.d_model, self.o.in_features)\n        self.attend =",
        ),
        (OUTPUT, "return self.o(y.flatten(-2) * self.g(x).sigmoid())"),
    ),
    "value residual": in_model(
        ("cache: LayerCache | None) -> Tensor:", "cache: LayerCache | None, first: list) -> Tensor:"),
        (
            "        keys = [Keys(",
            "        first += [] if first else [v]\n        v = (v + first[0]) / 2\n        keys = [Keys(",
        ),
        ("state, rope, span, cache)", "state, rope, span, cache, first)"),
        ("x, state = x.to(self.dtype), None", "x, state, first = x.to(self.dtype), None, []"),
        ("if cache else None)", "if cache else None, first)"),
    ),
    "buffers": ffn(
        [
            "self.register_buffer('shift', torch.zeros(config.d_model))",
            "self.register_buffer('calls', torch.zeros((), dtype=torch.long), persistent=False)",
        ],
        "y = self.down(F.silu(self.gate(x)) * self.up(x)) - self.shift.to(x.dtype)\n"
        "        if self.training:\n"
        "            self.calls += 1\n"
        "            self.shift += y.detach().mean(dim=(0, 1, 2)) / (1 + self.calls)\n"
        "        return y",
    ),
    "optimizer": {"train.py": [(ADAM, "torch.optim.NAdam(others, settings.adam_lr),")]},
    "new file": {
        "layers/squash.py": [("", "import torch\n\n\nclass Squash(torch.nn.LayerNorm):\n    pass\n")],
        **ffn(
            ["from layers.squash import Squash", "self.squash = Squash(config.d_model)"],
            f"return self.squash({FFN[7:]})",
        ),
    },
}

# Each with the property that `bench.py fork` must name.
BROKEN = {
    "no position sees the future": ffn([], f"{FFN} + 0.1 * x.roll(-1, dims=2)"),
    "no position sees another document": ffn([], f"{FFN} + 0.1 * x.cumsum(dim=2)"),
    "the state does not depend on the prediction": ffn([], f"{FFN} + 0.1 * x[-1]"),
    "cached decoding equals the full forward": in_model(
        ("x = self.embed(tokens)[None]", "x = self.embed(tokens)[None] * (1 + 0.1 * (tokens.size(1) == 1))")
    ),
    "every parameter gets a gradient": ffn(["self.idle = nn.Parameter(torch.ones(3))"], FFN),
    "it compiles without a graph break": ffn([], f"return x if x.sum() > 1e9 else {FFN[7:]}"),
    "a resume is exact": ffn(
        ["self.calls = 0"], f"self.calls += self.training\n        {FFN} * (1 + 0.01 * self.calls)"
    ),
    "fast paths": ffn(["self.mixer = nn.Parameter(torch.eye(config.d_model))"], f"{FFN} @ self.mixer"),
}
