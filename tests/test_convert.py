import json
import shutil

import pytest
import torch
import transformers
from helpers import prose, refusal, run, run_json, write_jsonl

from nanopause.runs.log import read_log
from sample import load

SIZES = dict(vocab_size=320, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, head_dim=16, max_position_embeddings=64, initializer_range=0.2, rms_norm_eps=1e-3)


LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_3 |= dict(original_max_position_embeddings=32)
FAMILIES = {
    "Llama": ("Llama", {}),
    "Llama 3.1": ("Llama", dict(rope_parameters=LLAMA_3 | dict(rope_theta=500.0), max_position_embeddings=131_072)),
    "Mistral": ("Mistral", dict(sliding_window=7)),
    "Mistral without a window": ("Mistral", dict(sliding_window=None)),
    "Qwen2.5": ("Qwen2", dict(sliding_window=7)),
    "Qwen2.5 that slides": ("Qwen2", dict(use_sliding_window=True, sliding_window=7, max_window_layers=0)),
    "Qwen3": ("Qwen3", {}),
    "Qwen3 that alternates": (
        "Qwen3",
        dict(use_sliding_window=True, sliding_window=7, layer_types=["sliding_attention", "full_attention"]),
    ),
}


def hugging_face(folder, bpe, family="Qwen3", shard="50KB", **keys):
    """Its weights are exact in bf16."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | dict(rope_parameters=dict(rope_theta=500.0)) | keys)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for p in model.parameters():
        p.data = (p.data.uniform_(0.5, 1.5) if p.ndim == 1 else p.data).bfloat16().float()
    model.save_pretrained(folder, max_shard_size=shard)
    shutil.copy(bpe, folder)
    return model


def edit_config(folder, keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys), "utf-8-sig")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_an_import_has_transformers_logits(tmp_path, bpe, name, tied):
    family, keys = FAMILIES[name]
    theirs = hugging_face(tmp_path / "hf", bpe, family, "1GB" if tied else "50KB", tie_word_embeddings=tied, **keys)
    if tied:  # as transformers 4 wrote it
        rope = dict(theirs.config.rope_parameters)
        edit_config(tmp_path / "hf", dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope, rope_parameters=None))
    run("convert", tmp_path / "hf", "--out", tmp_path / "ours")
    ours, tokens = load(tmp_path / "ours", "cpu")[0], torch.randint(320, (2, 64))
    assert (ours.config.tie_embeddings, ours.config.context) == (tied, theirs.config.max_position_embeddings)
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


def test_a_long_context_trains_and_scores_by_default_and_outlasts_short_rows(tmp_path, bpe):
    family, keys = FAMILIES["Llama 3.1"]
    theirs, base = hugging_face(tmp_path / "hf", bpe, family, **keys), tmp_path / "base"
    run("convert", tmp_path / "hf", "--out", base)
    run("prepare", write_jsonl(tmp_path / "a.jsonl", prose(300)), "--out", tmp_path / "data", "--tokenizer", base)
    assert run_json("eval", base, "--data", tmp_path / "data")[0]["loss"] > 0
    keys = [f"--init_from={base}", f"--data={tmp_path / 'data'}", "--device=cpu", "--steps=1", "--pause_start=1"]
    run("train", *keys, f"--out={tmp_path / 'default'}")
    run("train", *keys, f"--out={tmp_path / 'short'}", "--seq_len=16", "--batch_tokens=32", "--lr=0", "--adam_lr=0")
    ours, tokens = load(tmp_path / "short", "cpu")[0], torch.randint(320, (1, 200))
    assert (ours.config.seq_len, ours.config.context) == (16, 131_072)
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


def test_a_missing_shard_or_folder_is_named(tmp_path, bpe):
    hugging_face(tmp_path / "hf", bpe)
    shard = max((tmp_path / "hf").glob("*.safetensors"))
    shard.unlink()
    assert f"lacks {shard.name}" in refusal("convert", tmp_path / "hf", "--out", tmp_path / "ours")
    assert "is not a folder" in refusal("convert", tmp_path / "nowhere", "--out", tmp_path / "ours")


def test_the_pause_is_phased_into_an_import_without_a_jump(tmp_path, bpe):
    hugging_face(tmp_path / "hf", bpe)
    run("convert", tmp_path / "hf", "--out", tmp_path / "base")
    run(
        "prepare",
        write_jsonl(tmp_path / "a.jsonl", prose(300)),
        "--out",
        tmp_path / "data",
        "--tokenizer",
        tmp_path / "base",
    )
    keys = ["config/pretrained.py", f"--init_from={tmp_path / 'base'}", f"--data={tmp_path / 'data'}", "--device=cpu"]
    keys += ["--seq_len=32", "--batch_tokens=64", "--steps=4"]
    for start in (0.5, 1):
        run("train", *keys, f"--pause_start={start}", f"--out={tmp_path / str(start)}")
    phased, control = read_log(tmp_path / "0.5")[2], read_log(tmp_path / "1")[2]
    assert phased["free_pause"] and phased["loss"] == pytest.approx(control["loss"], abs=1e-5)
    assert max(run_json("sample", tmp_path / "0.5", "--temperature=50")[0]["tokens"]) < 300
    assert "--init_from" in refusal("train", *keys, f"--resume_from={tmp_path / 'base'}", f"--out={tmp_path / 'x'}")
    assert "not empty" in refusal("convert", tmp_path / "hf", "--out", tmp_path / "0.5")


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        (dict(attention_bias=True), "attention_bias"),
        (dict(mlp_bias=True), "mlp_bias"),
        (dict(rope_scaling=dict(type="dynamic", factor=8)), "dynamic rotary scaling (rope_scaling)"),
        (dict(rope_parameters=dict(rope_type="yarn", factor=4)), "yarn rotary scaling (rope_parameters)"),
        (dict(rope_scaling=LLAMA_3 | dict(high_freq_factor=1)), "high_freq_factor"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(hidden_act="gelu"), "gelu (hidden_act)"),
        (dict(use_sliding_window=True, sliding_window=8, max_window_layers=1, layer_types=None), "max_window_layers"),
        (dict(quantization_config=dict(bits=4)), "quantization_config"),
        (dict(model_type="gpt2"), "model_type gpt2"),
        (dict(num_hidden_layers=1), "blocks.1"),
    ],
)
def test_what_the_model_cannot_represent_is_refused_by_name(tmp_path, bpe, keys, name):
    hugging_face(tmp_path / "hf", bpe)
    edit_config(tmp_path / "hf", keys)
    assert name in refusal("convert", tmp_path / "hf", "--out", tmp_path / "ours")
