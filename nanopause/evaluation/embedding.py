"""What `predict_embedding` has learnt, in the paper's terms."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F

from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import require
from nanopause.model import GPT


def describe(model: GPT, tokenizer: Tokenizer) -> dict[str, Any]:
    vector = model.predict_embedding.detach().float()
    ids = [i for i, piece in enumerate(tokenizer.pieces) if piece is not None]
    table = model.embed.weight.detach()[ids].float()
    cosines, nearest = F.cosine_similarity(table, vector[None]).topk(min(5, len(ids)))
    pieces = [tokenizer.decode_bytes([ids[i]]) for i in nearest.tolist()]
    energy = vector.square()
    return dict(
        rms=energy.mean().sqrt().item(),
        rms_at_start=0.0 if model.config.pause_from_token or model.config.state_layers else 0.02,
        nearest_tokens=[piece.decode(errors="replace") or "<end of text>" for piece in pieces],
        nearest_cosines=[round(cosine, 3) for cosine in cosines.tolist()],
        top_10_energy=(energy.topk(min(10, len(energy))).values.sum() / energy.sum()).item(),
        cosine_with_mean=F.cosine_similarity(table.mean(dim=0), vector, dim=0).item(),
        norm_percentile=100 * (table.norm(dim=1) < vector.norm()).float().mean().item(),
    )


def plot(model: GPT, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(model.predict_embedding.detach().float().sort().values.cpu())
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(title="predict_embedding", xlabel="coordinate, sorted by value", ylabel="value")
    figure.savefig(path, dpi=150)
