"""With real models from the Hugging Face Hub: make test-hub"""

import hashlib
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, run, run_json
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanopause.data.encode import Encoder
from nanopause.data.readers import Reading
from nanopause.data.tokenizer import get_tokenizer
from nanopause.runs.checkpoint import open_checkpoint
from nanopause.runs.start import switched
from nanopause.serving.hf_tokenizer import to_hugging_face

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("*.py")))


@torch.no_grad()
def test_smollm2_has_transformers_logits_on_both_sides_of_the_switch(tmp_path):
    run("convert", SMOL, "--out", tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    ours, tokenizer = checkpoint.model(replace(checkpoint.config, pause_from_token=True)), checkpoint.tokenizer()
    tokens = torch.tensor([[tokenizer.eot, *tokenizer.encode(TEXT)[:200]]])
    expected = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(tokens).logits
    for model in (ours, switched(ours, True, 0, torch.device("cpu"))):
        torch.testing.assert_close(model(tokens), expected, atol=1e-3, rtol=0)


def test_smollm2_instruct_and_its_export_answer_with_transformers_greedy_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    run("convert", f"{SMOL}-Instruct", "--out", tmp_path / "run")
    run("convert", tmp_path / "run", "--export", tmp_path / "hf")
    flags = ["--chat", "--temperature=0", "--max_new_tokens=40", "--device=cpu"]
    turns = run_json("sample", tmp_path / "run", *flags, stdin=b"What is the capital of France?\nTell me about it.\n")
    for name in (f"{SMOL}-Instruct", tmp_path / "hf"):
        tokenizer, messages = AutoTokenizer.from_pretrained(name, trust_remote_code=True), []
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, dtype=torch.float32)
        for turn in turns:
            messages.append(dict(role="user", content=turn["prompt"]))
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            assert model.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.size(1) :].tolist() == turn["tokens"]
            messages.append(dict(role="assistant", content=turn["text"]))


def test_gpt2s_ids_are_the_same_whole_in_pieces_and_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    for theirs, tiktokens in (("merges.txt", "vocab.bpe"), ("vocab.json", "encoder.json")):
        url = f"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/{tiktokens}"
        shutil.copy(hf_hub_download("openai-community/gpt2", theirs), tmp_path / hashlib.sha1(url.encode()).hexdigest())
    text = TEXT.replace("<|endoftext|>", "") * 3
    ours = get_tokenizer("gpt2")
    expected = [
        50_256,
        *Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json")).encode(text).ids,
    ]
    assert len(text) > 2**17 and Encoder(ours, Reading()).encode_text(text, opens=True)[0].tolist() == expected
    assert to_hugging_face(ours).encode(text).ids == expected
