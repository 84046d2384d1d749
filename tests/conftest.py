import os

os.environ["OMP_NUM_THREADS"] = "1"  # here and in every child, so that their sums round alike
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from helpers import TINY, prose, run, write_jsonl


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data set so small that a run of 12 steps crosses an epoch."""
    folder = tmp_path_factory.mktemp("data")
    write_jsonl(folder / "train.jsonl", prose(25, seed=0))
    write_jsonl(folder / "val.jsonl", prose(6, seed=1))
    run("prepare", folder / "train.jsonl", "--val", folder / "val.jsonl", "--out", folder / "set")
    return folder / "set"


@pytest.fixture(scope="session")
def flags(data):
    """A run of 12 steps that switches after 6."""
    return [*TINY, f"--data={data}"]


@pytest.fixture(scope="session")
def trained(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "straight"
    run("train", *flags, f"--out={out}", "--save_at=3,6,9")
    return out


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    """A byte-level tokenizer.json."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(prose(200), trainer)
    path = tmp_path_factory.mktemp("bpe") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture
def tiktoken_encoding(monkeypatch):
    """Stands in for the downloads: `gpt2` and `cl100k_base` are small, with cl100k_base's pattern, gap and size."""
    import tiktoken

    pattern = r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""  # noqa: E501
    merged = [b"th", b"the", b" the", b"at", b" c", b" cat", b"12", b"123", b"45", b"34", b"\n\n", b"  ", b" \n"]
    ranks = {piece: i for i, piece in enumerate([bytes([b]) for b in range(256)] + merged)}

    def get(name):
        special = {"<|endoftext|>": 50_256 if name == "gpt2" else 100_257}
        return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)

    monkeypatch.setattr(tiktoken, "get_encoding", get)
    return get
