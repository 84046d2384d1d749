"""For the tests of data: what a prepared folder holds, and stand-ins for published tokenizers."""

import json

import numpy as np
from helpers import prose
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from nanopause.data.dataset import open_dataset

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def documents(folder, split):
    data = open_dataset(folder)
    tokens = getattr(data, split).read(0, 10**9)
    assert tokens[0] == data.tokenizer.eot
    parts = np.split(tokens, np.flatnonzero(tokens == data.tokenizer.eot)[1:])
    return [data.tokenizer.decode(part.tolist()) for part in parts]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def byte_level(*special):
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*prose(100), "\n\n" * 50], trainer)
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def opened_by(tokenizer, name):
    special = [(name, tokenizer.token_to_id(name))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{name} $A", special_tokens=special)
    return tokenizer


def llama_3():
    names = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    return opened_by(byte_level(*names), names[0])


def qwen():
    tokenizer = byte_level("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<tool_call>", "<think>", "</think>")])
    return tokenizer


def sentencepiece_bpe(special, extra=()):
    merges = [("▁", "▁"), ("t", "h"), ("th", "e"), ("▁", "the"), ("a", "t"), ("▁", "a"), ("▁", "c"), ("▁c", "at")]
    vocab = [*special, *extra, *(f"<0x{b:02X}>" for b in range(256)), *"▁abcdefghijklmnopqrstuvwxyz<>/"]
    vocab += ["".join(pair) for pair in merges]
    model = models.BPE({token: i for i, token in enumerate(vocab)}, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def gemma_3():
    """Runs of spaces and HTML tags, "</s>" among them, are added tokens that are not special."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = sentencepiece_bpe(special, ["</s>", "\n\n"])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("</s>", "\n\n", "▁▁")])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return opened_by(tokenizer, "<bos>")


def mistral():
    """It puts a space before a text, but not after a control token."""
    tokenizer = sentencepiece_bpe(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return opened_by(tokenizer, "<s>")


def t5():
    """Its control tokens are the likeliest pieces of its Unigram model. It folds white space, and has no bytes."""
    letters = [(letter, -4.0) for letter in "▁abcdefghijklmnopqrstuvwxyzï世界12345,.</>"]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁the", -2.0), ("at", -3.0), *letters]
    tokenizer = Tokenizer(models.Unigram(vocab, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def save(tokenizer, folder, **config):
    """As a model's folder."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
