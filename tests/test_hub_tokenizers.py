"""With real tokenizers from the Hugging Face Hub: make test-hub"""

import hashlib
import shutil

import numpy as np
import pytest
from helpers import ROOT, run, write_jsonl
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from nanopause.data.dataset import open_dataset
from nanopause.data.encode import Encoder
from nanopause.data.loader import validation_rows
from nanopause.data.readers import Reading
from nanopause.data.tokenizer import get_tokenizer

pytestmark = pytest.mark.hub
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = ((ROOT / "model.py").read_text("utf-8") + "naïve 世界 🙂, 1234567") * 12


@pytest.mark.parametrize("name", ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", INSTRUCT])
def test_ids_text_and_bytes_are_the_librarys(name):
    ours, theirs = get_tokenizer(name), Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids, lossy = Encoder(ours, Reading()).encode_text(TEXT, opens=True)
    text = theirs.decode(ids.tolist())
    assert ids[1:].tolist() == theirs.encode(TEXT, add_special_tokens=False).ids and ours.decode(ids) == text
    assert ours.count_bytes(ids, np.arange(len(ids)) == 1).sum() == len(text.encode())
    assert lossy == (name != INSTRUCT)
    assert ours.eot not in ours.encode("<s>old</s> <|endoftext|>")


def test_gpt2_is_one_tokenizer_in_either_library(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    for theirs, tiktokens in (("merges.txt", "vocab.bpe"), ("vocab.json", "encoder.json")):
        url = f"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/{tiktokens}"
        shutil.copy(hf_hub_download("openai-community/gpt2", theirs), tmp_path / hashlib.sha1(url.encode()).hexdigest())
    assert get_tokenizer("gpt2").fingerprint == get_tokenizer("openai-community/gpt2").fingerprint


def test_smollm2s_conversations(tmp_path):
    texts = ["What is 12345 + 1?", "12346.", "And twice that?", "24692, I think."]
    messages = [dict(role="assistant" if i % 2 else "user", content=text) for i, text in enumerate(texts)]
    source = write_jsonl(tmp_path / "a.jsonl", [dict(messages=messages[:2])])
    val = write_jsonl(tmp_path / "b.jsonl", [dict(messages=messages)])
    run("prepare", source, "--val", val, "--out", tmp_path / "out", "--tokenizer", INSTRUCT)
    data, theirs = open_dataset(tmp_path / "out"), AutoTokenizer.from_pretrained(INSTRUCT)
    targets = validation_rows(data, 200, 200, 0, 1).targets
    assert data.val.read(0, 200).tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert theirs.decode(targets[targets >= 0]) == "12346.<|im_end|>24692, I think.<|im_end|>"
