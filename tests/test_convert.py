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


def hugging_face(folder, bpe, family="Qwen3", **keys):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, rope_parameters=dict(rope_theta=500.0), **keys)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for gain in (p for p in model.parameters() if p.ndim == 1):
        gain.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="50KB")
    shutil.copy(bpe, folder)
    return model


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("tied", [False, True])
def test_an_import_has_transformers_logits(tmp_path, bpe, family, tied):
    theirs = hugging_face(tmp_path / "hf", bpe, family, tie_word_embeddings=tied)
    run("convert", tmp_path / "hf", "--out", tmp_path / "ours")
    ours, tokens = load(tmp_path / "ours", "cpu")[0], torch.randint(320, (2, 64))
    assert ours.config.tie_embeddings == tied
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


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
        (dict(rope_scaling=dict(rope_type="llama3", factor=8)), "rope_scaling llama3"),
        (dict(rope_parameters=dict(rope_type="yarn", factor=4)), "rope_scaling yarn"),
        (dict(hidden_act="gelu"), "gelu"),
        (dict(use_sliding_window=True), "use_sliding_window"),
        (dict(model_type="gpt2"), "gpt2"),
        (dict(num_hidden_layers=1), "blocks.1"),
    ],
)
def test_what_the_model_cannot_represent_is_refused_by_name(tmp_path, bpe, keys, name):
    hugging_face(tmp_path / "hf", bpe)
    path = tmp_path / "hf/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    assert name in refusal("convert", tmp_path / "hf", "--out", tmp_path / "ours")
