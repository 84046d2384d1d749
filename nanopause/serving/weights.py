"""A Hugging Face folder's weights, under our names."""

import json
import re
from pathlib import Path

import torch

from nanopause.errors import UserError
from nanopause.model import GPT, Config
from nanopause.runs.checkpoint import SkipInit
from nanopause.runs.tensors import Tensors, read_tensors

NAMES = {  # theirs, as patterns, and ours
    r"^layers\.": "blocks.",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attn",
    r"mlp": "ffn",
    r"_proj": "",
}


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise UserError(f"{folder} has no {whole.name}: only safetensors are read, since a pickle can run code")
    try:
        files = sorted({folder / Path(file).name for file in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError) as error:
        raise UserError(f"{index} is damaged ({error}): download it again") from None
    if missing := [file.name for file in files if not file.exists()]:
        raise UserError(f"{folder} lacks {', '.join(missing)}, which its index names: finish the download")
    return files


def read_weights(folder: Path) -> Tensors:
    shards = [read_tensors(path, copy=False) for path in weight_files(folder)]
    return {name.removeprefix("model."): tensor for shard in shards for name, tensor in shard.items()}


def renamed(theirs: Tensors, tied: bool) -> Tensors:
    """A head that is tied and stored all the same is dropped. One that differs from the embedding is kept."""
    weights = {}
    for name, tensor in theirs.items():
        for pattern, ours in NAMES.items():
            name = re.sub(pattern, ours, name)
        if not name.endswith("rotary_emb.inv_freq"):
            weights[name] = tensor
    if tied and "head.weight" in weights:
        weights.setdefault("embed.weight", weights["head.weight"])
        if torch.equal(weights["head.weight"], weights["embed.weight"]):
            del weights["head.weight"]
    return weights


def as_checkpointed(exported: Tensors, config: Config) -> Tensors:
    """An export also holds a fork's unsaved buffers, and transformers saves a fork's tied weights only once."""
    with SkipInit():
        model = GPT(config)
    saved, weights = model.state_dict(keep_vars=True), dict(exported)
    for name, _ in model.named_buffers(remove_duplicate=False):
        if name not in saved:
            weights.pop(name, None)
    stored = {id(tensor): weights[name] for name, tensor in saved.items() if name in weights}
    return {name: stored[id(tensor)] for name, tensor in saved.items() if id(tensor) in stored} | weights
