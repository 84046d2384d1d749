"""Hugging Face models in and out.

    python convert.py HuggingFaceTB/SmolLM2-135M --out out/smollm2     # a Llama or Qwen3, from the Hub or a folder
    python convert.py out/demo --export my-model                       # for transformers and vLLM

An import is a checkpoint for sample.py, eval.py and train.py --init_from. An export can be imported again.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nanopause.configurator import fill, parse_flags
from nanopause.data.tokenizer import SPEC, load_tokenizer, read_tokenizer_json
from nanopause.errors import UserError, first_line, require, say, script
from nanopause.model import Config
from nanopause.runs.checkpoint import config_from, model_from, open_checkpoint, save_checkpoint
from nanopause.runs.tensors import Tensors, checksum, read_tensors

NAMES = {  # theirs, as patterns, and ours
    r"^model\.": "",
    r"^layers\.": "blocks.",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attn",
    r"mlp": "ffn",
    r"_proj": "",
}


@dataclass(frozen=True)
class Options:
    out: Path | None = None  # import into this new folder
    export: Path | None = None  # export into this new folder
    eot: str | None = None  # the token that opens a document, where its name is unusual


def fetch(name: str, patterns: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    hub = require("huggingface_hub", "hf")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise UserError(f"{name} is not a folder, and the Hub did not give it ({first_line(error)})") from None


def translate(theirs: dict[str, Any], name: str) -> Config:
    """Our config for theirs. What this model cannot represent exactly is refused."""
    family = theirs.get("model_type")
    if family == "nanopause":
        return config_from(theirs["nanopause"], name)
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    refusals = {
        f"model_type {family}": family not in ("llama", "qwen3"),
        "biases (attention_bias or mlp_bias)": theirs.get("attention_bias")
        or theirs.get("mlp_bias")
        or family == "qwen2",
        f"scaled rotary positions (rope_scaling {scaling})": scaling != "default",
        "partial_rotary_factor": (theirs | rope).get("partial_rotary_factor") not in (None, 1),
        f"hidden_act {theirs.get('hidden_act')}": theirs.get("hidden_act", "silu") not in ("silu", "swish"),
        "sliding layers (use_sliding_window)": theirs.get("use_sliding_window"),
        "quantised weights (quantization_config)": theirs.get("quantization_config"),
    }
    if found := [what for what, present in refusals.items() if present]:
        raise UserError(
            f"{name} has {' and '.join(found)}, which nanopause cannot represent: take a plain Llama or Qwen3"
        )
    heads, width, context = theirs["num_attention_heads"], theirs["hidden_size"], theirs["max_position_embeddings"]
    return Config(
        n_layer=theirs["num_hidden_layers"],
        d_model=width,
        n_head=heads,
        n_kv_head=theirs.get("num_key_value_heads") or heads,
        head_dim=theirs.get("head_dim") or (128 if family == "qwen3" else width // heads),
        d_ffn=theirs["intermediate_size"],
        vocab_size=theirs["vocab_size"],
        seq_len=context,
        window=context,
        full_every=1,
        rope_fraction=1.0,
        rope_theta=float((theirs | rope).get("rope_theta", 10_000)),
        qk_norm=family == "qwen3",
        norm_eps=theirs.get("rms_norm_eps", 1e-6),
        tie_embeddings=theirs.get("tie_word_embeddings", False),
    )


def read_weights(folder: Path) -> Tensors:
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    weights = {}
    for path in (folder / Path(file).name for file in files):
        if not path.exists():
            raise UserError(f"{folder} has no {path.name}: only safetensors are read, since a pickle can run code")
        for name, tensor in read_tensors(path).items():
            for pattern, ours in NAMES.items():
                name = re.sub(pattern, ours, name)
            if not name.endswith("rotary_emb.inv_freq"):
                weights[name] = tensor
    return weights


def import_model(name: str, out: Path, eot: str | None) -> None:
    try:
        config = translate(json.loads((fetch(name, ["config.json"]) / "config.json").read_bytes()), name)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"the config.json of {name} is not a Llama's or Qwen3's ({type(error).__name__}: {error})"
        ) from None
    folder = fetch(name, ["tokenizer.json", SPEC, "vocab.tiktoken", "model*.safetensors*"])
    tokenizer = (
        load_tokenizer(folder)
        if (folder / SPEC).exists()
        else read_tokenizer_json(folder / "tokenizer.json", Path(name).name, eot)
    )
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"{name} has {tokenizer.vocab_size} ids in its tokenizer and only {config.vocab_size} embeddings"
        )
    weights = read_weights(folder)
    if config.tie_embeddings and "head.weight" in weights:
        if torch.equal(weights["head.weight"], weights.setdefault("embed.weight", weights["head.weight"])):
            del weights["head.weight"]
        else:
            config = replace(config, tie_embeddings=False)
    model = model_from(config, weights, name)
    save_checkpoint(out, 0, model, tokenizer, {}, train={}, id=checksum(weights), source=Path(name).name)
    say(f"{out}: {sum(p.numel() for p in model.parameters()):,} parameters from {name}")


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options)
    options = fill(Options, flags)
    target = options.out or options.export
    if len(names) != 1 or target is None or (options.out and options.export):
        raise UserError("use python convert.py HUB_NAME_OR_FOLDER --out DIR, or python convert.py RUN --export DIR")
    if target.exists() and any(path.name != ".saving" for path in target.iterdir()):
        raise UserError(f"{target} is not empty: name a new folder")
    if options.out:
        import_model(names[0], target, options.eot)
    else:
        require("transformers", "serve")
        from nanopause.serving.export import export

        export(open_checkpoint(names[0]), target)


if __name__ == "__main__":
    main()
