import json
import os
import random
import shutil

import pytest
import torch
from helpers import ROOT, VARIANTS, finish, random_model, refusal, run, save_model, spawn, tensors
from safetensors.torch import load_file
from transformers import AutoTokenizer, dynamic_module_utils

from nanopause.data.tokenizer import described, get_tokenizer
from nanopause.runs.checkpoint import open_checkpoint
from nanopause.runs.log import read_log
from sample import generate

PROMPTS = ["a", "a prompt that is longer than the seq_len of 32"]

# What someone without nanopause runs.
STRANGER = """
import json, sys, torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
sys.modules.update(dict.fromkeys(["nanopause", "model", "cache", "errors", "train_kernels", "serving", "tiktoken"]))
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    batch = tokenizer(json.loads(sys.argv[1]), return_tensors="pt", padding=True)
    found = dict(logits=model(**batch).logits, loss=model(batch.input_ids[1:], labels=batch.input_ids[1:]).loss)
    for cached in (True, False):
        for beams in (1, 2):
            found[f"{cached} {beams}"] = model.generate(**batch, max_new_tokens=12, use_cache=cached, num_beams=beams)
    save_file({name: tensor.contiguous() for name, tensor in found.items()}, f"{folder}.safetensors")
"""


def test_an_export_runs_without_nanopause_and_gives_our_logits_and_samples(tmp_path):
    names = ("token", "shared", "window")  # test_transformers.py has the others
    models = {name: random_model(**VARIANTS[name], tie_embeddings=name != "token").bfloat16().float() for name in names}
    for name, model in models.items():
        run("convert", save_model(model, tmp_path / "runs" / name), "--export", tmp_path / name)
    env = os.environ | dict(HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="1")
    finish(
        spawn(
            "-c", STRANGER, json.dumps(PROMPTS), *(tmp_path / name for name in models), cwd=tmp_path / "runs", env=env
        )
    )
    for name, model in models.items():
        found = load_file(tmp_path / f"{name}.safetensors")
        assert torch.equal(found["True 1"], found["False 1"]) and torch.equal(found["True 2"], found["False 2"])
        for row, sample in enumerate(
            generate(model, get_tokenizer("bytes"), PROMPTS, max_new_tokens=12, temperature=0)
        ):
            tokens = torch.tensor([[256, *sample.prompt.encode()]])
            torch.testing.assert_close(found["logits"][row, -tokens.size(1) :], model(tokens)[0], atol=1e-4, rtol=0)
            assert found["True 1"][row, len(PROMPTS[1]) + 1 :].tolist()[: len(sample.tokens)] == sample.tokens
        torch.testing.assert_close(found["loss"], model(tokens[:, :-1], tokens[:, 1:]))


def test_an_export_is_named_and_described_and_imports_again(trained, tmp_path):
    run("convert", trained, "--export", tmp_path / "hf")
    config, card = json.loads((tmp_path / "hf/config.json").read_text()), (tmp_path / "hf/README.md").read_text()
    assert config["architectures"] == ["NanopauseForCausalLM"] and "seq_len" not in config
    assert f"{read_log(trained)[-1]['val_loss']:.4f}" in card and "2,304 tokens" in card and "from step 6" in card
    assert {tensor.dtype for tensor in load_file(tmp_path / "hf/model.safetensors").values()} == {torch.bfloat16}
    run("convert", tmp_path / "hf", "--out", tmp_path / "back")
    rounded = {name: tensor.bfloat16().float() for name, tensor in tensors(trained).items()}
    torch.testing.assert_close(tensors(tmp_path / "back"), rounded, rtol=0, atol=0)
    there, back = open_checkpoint(trained), open_checkpoint(tmp_path / "back")
    assert there.config == back.config and there.tokenizer().fingerprint == back.tokenizer().fingerprint


def test_an_export_of_version_0_1_imports_unless_it_was_edited(tmp_path):
    shutil.unpack_archive(ROOT / "tests/export_0_1.zip", tmp_path / "hf")
    run("convert", tmp_path / "hf", "--out", tmp_path / "back")
    tokens = torch.arange(170)[None]
    loss = open_checkpoint(tmp_path / "back").model()(tokens[:, :-1], tokens[:, 1:])
    assert loss.item() == pytest.approx(float((tmp_path / "hf/expected_loss.txt").read_text()), abs=1e-5)
    (tmp_path / "hf/model.py").write_text((tmp_path / "hf/model.py").read_text().replace("F.silu", "F.gelu"))
    assert "edited model.py" in refusal("convert", tmp_path / "hf", "--out", tmp_path / "fork")


@pytest.mark.parametrize("kind", ["bytes", "cl100k_base", "bpe", "characters"])
def test_the_exported_tokenizer_gives_our_ids(tmp_path, bpe, tiktoken_encoding, monkeypatch, kind):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    ours = (
        get_tokenizer(str(bpe) if kind == "bpe" else kind)
        if kind != "characters"
        else described(kind=kind, name=kind, characters="a t\n")
    )
    run(
        "convert",
        save_model(random_model(vocab_size=ours.vocab_size), tmp_path / "run", ours),
        "--export",
        tmp_path / "hf",
    )
    theirs, rng = AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True), random.Random(0)
    for _ in range(200):
        text = "".join(
            rng.choices(["the", " cat", "12", "345", " ", "\n", "'S", "世", "é", ".", "<|endoftext|>"], k=12)
        )
        assert theirs(text).input_ids == [ours.eot, *ours.encode(text)]
        assert theirs.decode(ours.encode(text)) == text
