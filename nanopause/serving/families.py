"""The config.json of a Llama, Mistral, Qwen2 or Qwen3 as our Config. What we cannot compute exactly is refused."""

from typing import Any

from nanopause.errors import UserError
from nanopause.model import Config

LONGEST_ROWS = 2048  # an import's seq_len, so that training and scoring fit in memory whatever its context
QWEN = dict(max_position_embeddings=32_768, num_key_value_heads=32, sliding_window=4096, max_window_layers=28)
DEFAULTS: dict[str, dict[str, Any]] = {  # what transformers assumes where a config.json is silent
    "llama": dict(max_position_embeddings=2048),
    "mistral": dict(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096),
    "qwen2": QWEN,
    "qwen3": QWEN | dict(head_dim=128),
}


def rotary_settings(theirs: dict[str, Any]) -> dict[str, Any]:
    """Wherever this version of transformers wrote them."""
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    return dict(rope_theta=10_000, rope_type=rope.get("type", "default")) | theirs | rope


def stretch_keys(rope: dict[str, Any]) -> dict[str, Any]:
    if rope["rope_type"] != "llama3":
        return {}
    original = rope.get("original_max_position_embeddings", rope["max_position_embeddings"])
    return dict(
        rope_stretch=float(rope["factor"]),
        rope_stretch_from=original / rope["high_freq_factor"],
        rope_stretch_to=original / rope["low_freq_factor"],
    )


def layer_types(theirs: dict[str, Any]) -> list[str]:
    family, layers = theirs["model_type"], range(theirs["num_hidden_layers"])
    slides = theirs.get("sliding_window") and (family == "mistral" or theirs.get("use_sliding_window"))
    if family == "llama" or not slides:
        return ["full_attention" for _ in layers]
    first_sliding = 0 if family == "mistral" else theirs["max_window_layers"]
    usual = ["sliding_attention" if layer >= first_sliding else "full_attention" for layer in layers]
    return theirs.get("layer_types") or usual


def full_every(types: list[str]) -> int | None:
    """The period that gives these layers, if one does."""
    for period in range(1, len(types) + 2):
        ours = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(len(types))]
        if ours == types:
            return period
    return None


def obstacles(theirs: dict[str, Any]) -> list[str]:
    rope = rotary_settings(theirs)
    scaling, activation = rope["rope_type"], theirs.get("hidden_act", "silu")
    scaling_key = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    pattern_keys = "use_sliding_window with max_window_layers" if theirs.get("use_sliding_window") else "sliding_window"
    output_bias = theirs.get("attention_bias") and theirs["model_type"] != "qwen2"
    no_ramp = scaling == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]
    present = {
        "a bias on attention's output (attention_bias)": output_bias,
        "biases in the FFN (mlp_bias)": theirs.get("mlp_bias"),
        f"{scaling} rotary scaling ({scaling_key})": scaling not in ("default", "llama3"),
        f"rotary settings for each kind of layer ({scaling_key})": "full_attention" in rope,
        "a high_freq_factor at or below its low_freq_factor": no_ramp,
        "partial rotary positions (partial_rotary_factor)": rope.get("partial_rotary_factor") not in (None, 1),
        f"the activation {activation} (hidden_act)": activation not in ("silu", "swish"),
        f"full layers at uneven intervals (layer_types, {pattern_keys})": not full_every(layer_types(theirs)),
        "attention to later tokens (is_causal)": theirs.get("is_causal") is False,
        "layers of different shapes (per_layer_config)": theirs.get("per_layer_config"),
        "quantised weights (quantization_config)": theirs.get("quantization_config"),
    }
    return [what for what, found in present.items() if found]


def translate(theirs: dict[str, Any], name: str) -> Config:
    family = theirs.get("model_type")
    if family not in DEFAULTS:
        raise UserError(
            f"{name} has model_type {family}, and nanopause imports {', '.join(DEFAULTS)}: take one of those"
        )
    theirs = DEFAULTS[family] | theirs
    if found := obstacles(theirs):
        raise UserError(f"{name} has {' and '.join(found)}, which nanopause cannot compute: take a model without")
    heads, width, context = theirs["num_attention_heads"], theirs["hidden_size"], theirs["max_position_embeddings"]
    rope, period = rotary_settings(theirs), full_every(layer_types(theirs)) or 1
    return Config(
        n_layer=theirs["num_hidden_layers"],
        d_model=width,
        n_head=heads,
        n_kv_head=theirs.get("num_key_value_heads") or heads,
        head_dim=theirs.get("head_dim") or width // heads,
        d_ffn=theirs["intermediate_size"],
        vocab_size=theirs["vocab_size"],
        seq_len=min(context, LONGEST_ROWS),
        context=context,
        window=context if period == 1 else theirs["sliding_window"],
        full_every=period,
        rope_fraction=1.0,
        rope_theta=float(rope["rope_theta"]),
        **stretch_keys(rope),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2",
        norm_eps=theirs.get("rms_norm_eps", 1e-6),
        tie_embeddings=theirs.get("tie_word_embeddings", False),
    )
