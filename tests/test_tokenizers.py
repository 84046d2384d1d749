import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import prose, refusal, run, said, write_jsonl
from prepared import byte_level, contents, documents, gemma_3, llama_3, mistral, qwen, save, t5
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from nanopause.data import bpe as bpe_training
from nanopause.data import chunks, encode, split
from nanopause.data.dataset import open_dataset
from nanopause.data.text import text_dataset
from nanopause.data.tokenizer import get_tokenizer

FAMILIES = {gemma_3: "<bos>", llama_3: "<|begin_of_text|>", qwen: "<|endoftext|>", mistral: "<s>", t5: "</s>"}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_text_and_byte_counts_are_the_librarys(tmp_path, family):
    theirs = family()
    ours = get_tokenizer(save(theirs, tmp_path))
    assert ours.eot == theirs.token_to_id(FAMILIES[family])
    for text in [*prose(20), "if a\n\n    the  cat", "a <think> b", "🙂 the end"]:
        ids = theirs.encode(text, add_special_tokens=False).ids
        counts = ours.count_bytes(np.array(ids), np.arange(len(ids)) == 0)
        assert ours.encode(text) == ids
        assert (ours.decode(ids), counts.sum()) == (theirs.decode(ids), len(theirs.decode(ids).encode()))


@pytest.mark.parametrize("family", FAMILIES)
def test_text_never_becomes_a_control_token(tmp_path, family):
    ours = get_tokenizer(save(family(), tmp_path))
    for name in ours.library.controls:
        ids = ours.encode(f"a{name} {name}")
        assert ours.decode(ids) == f"a{name} {name}" and not {*ids} & {*ours.library.controls.values()}


def test_gemmas_closing_tag_is_an_ordinary_token(tmp_path):
    theirs = gemma_3()
    theirs.post_processor = None
    ours, tag = get_tokenizer(save(theirs, tmp_path)), theirs.token_to_id("</s>")
    assert tag in ours.encode("old</s>") and ours.stops == (1, 5)  # <eos> and <end_of_turn>


def test_no_merge_and_no_unknown_character_opens_a_document(tmp_path):
    vocab = {"a": 0, "<": 1, "/s>": 2, "</s>": 3, "/": 4, "s>": 5, "s": 6, ">": 7}
    theirs = Tokenizer(models.BPE(vocab, [("s", ">"), ("/", "s>"), ("<", "/s>")], unk_token="</s>"))
    ours = get_tokenizer(save(theirs, tmp_path))
    assert theirs.encode("a</s>?").ids == [0, 3, 3] and (ours.eot, ours.encode("a</s>?")) == (3, [0, 1, 2])


def test_settings_saved_in_the_file_change_nothing(tmp_path):
    plain, text = get_tokenizer(save(qwen(), tmp_path / "plain")), " ".join(prose(30))
    theirs = qwen()
    theirs.enable_padding(direction="left", pad_id=302, pad_token="<|im_end|>", length=900)
    theirs.enable_truncation(8)
    theirs.model.dropout = 0.5
    ours = get_tokenizer(save(theirs, tmp_path / "set"))
    assert (ours.eot, ours.encode(text), ours.fingerprint) == (plain.eot, plain.encode(text), plain.fingerprint)


EDITS = {
    "fewer merges": lambda state: state["model"]["merges"].pop(),
    "merges in another order": lambda state: state["model"]["merges"].reverse(),
    "a normalizer": lambda state: state.update(normalizer=json.loads(normalizers.Replace("qq", "z").__getstate__())),
    "a splitter": lambda state: state.update(pre_tokenizer=json.loads(pre_tokenizers.ByteLevel(True).__getstate__())),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_same_vocabulary_with_other_rules_is_another_tokenizer(tmp_path, bpe, edit):
    state = json.loads(bpe.read_bytes())
    (tmp_path / "same.json").write_text(json.dumps(state, indent=3, sort_keys=True))
    EDITS[edit](state)
    (tmp_path / "other.json").write_text(json.dumps(state))
    ours, same, other = (get_tokenizer(str(path)) for path in (bpe, tmp_path / "same.json", tmp_path / "other.json"))
    assert ours.fingerprint == same.fingerprint != other.fingerprint and ours.pieces == other.pieces


def test_the_fingerprint_in_format_1_runs_still_belongs_to_its_tokenizer(tmp_path):
    assert get_tokenizer(save(gemma_3(), tmp_path)).vocabulary_fingerprint == "ed5c33c8eb40b7ba"
    run_json = json.loads((Path(__file__).parent / "format_1/run/run.json").read_bytes())
    assert open_dataset(Path(__file__).parent / "format_1/data").fingerprint == run_json["data_fingerprint"]


def test_the_template_and_the_stops_travel(tmp_path):
    theirs = byte_level("<|endoftext|>", "<|end|>", "<|call|>")
    templates = [dict(name="tool_use", template="no"), dict(name="default", template="yes")]
    folder = save(theirs, tmp_path / "model", chat_template=templates, eos_token=dict(content="<|end|>"))
    (tmp_path / "model/generation_config.json").write_text(json.dumps(dict(eos_token_id=[302, 99_999])))
    run("prepare", write_jsonl(tmp_path / "a.jsonl", prose(9)), "--out", tmp_path / "out", "--tokenizer", folder)
    found = open_dataset(tmp_path / "out").tokenizer
    assert (found.chat_template, found.stops) == ("yes", (300, 301, 302))
    (tmp_path / "model/chat_template.jinja").write_text("newer")
    assert get_tokenizer(folder).chat_template == "newer" and get_tokenizer(folder).fingerprint == found.fingerprint


@pytest.mark.parametrize("family", ["bytes", "cl100k_base", *FAMILIES])
def test_a_long_document_in_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, tiktoken_encoding, family):
    for module in (chunks, encode):
        monkeypatch.setattr(module, "PIECE", 50)
    tokenizer = get_tokenizer(family if isinstance(family, str) else save(family(), tmp_path))
    rng = random.Random(0)
    text = "".join(word + rng.choice([" ", " ", "  ", "\n\n", ", "]) for word in " ".join(prose(80)).split())
    (tmp_path / "a.txt").write_text(text := text + "<|endoftext|> </s>", "utf-8")
    with text_dataset(tmp_path / "a.txt", tokenizer) as data:
        assert data.val.read(0, 10**9).tolist() == [tokenizer.eot, *tokenizer.encode(text)]
        assert data.val.shards[0].dtype == ("uint32" if family == "cl100k_base" else "uint16")
        assert bool(data.caveat) == (family is t5)


@pytest.mark.parametrize(("family", "lost"), [(t5, "the ж cat"), (t5, "the\ncat"), (qwen, "nai\u0308ve")])
def test_lost_text_is_counted_and_bits_per_byte_says_so(tmp_path, family, lost):
    train, keys = write_jsonl(tmp_path / "a.jsonl", ["a mat", lost * 2]), ["--tokenizer", save(family(), tmp_path)]
    for name, texts, count in (("kept", ["the cat"], 1), ("lost", ["the cat", lost], 2)):
        val = write_jsonl(tmp_path / "v.jsonl", texts)
        assert f"dropped characters in {count} " in said(
            "prepare", train, "--val", val, "--out", tmp_path / name, *keys
        )
    assert not open_dataset(tmp_path / "kept").caveat and "in 50% of" in open_dataset(tmp_path / "lost").caveat


def test_a_tokenizer_that_cannot_be_downloaded_says_how_to_supply_it(tmp_path, monkeypatch):
    def offline(name):
        raise ConnectionError

    monkeypatch.setattr("tiktoken.get_encoding", offline)
    assert "TIKTOKEN_CACHE_DIR" in refusal("prepare", "--out", tmp_path, "--tokenizer=gpt2")


def own_words(count):
    """Documents that each repeat a word of their own, so that a trainer that sees one learns its word."""
    rng = random.Random(0)
    return [f" {''.join(rng.sample('abcdefghijklmnopqrstuvwxyz', 6))}" * 30 for _ in range(count)]


@pytest.mark.parametrize("count", [3, 200])
def test_a_trained_tokenizer_is_the_same_each_time_and_has_seen_only_the_training_side(tmp_path, count):
    source = write_jsonl(tmp_path / "a.jsonl", texts := own_words(count))
    for out in ("one", "two"):
        assert "pairs for only" in said("prepare", source, "--out", tmp_path / out, "--train_tokenizer=5000")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    tokenizer, val = open_dataset(tmp_path / "one").tokenizer, documents(tmp_path / "one", "val")
    assert sorted(text for text in texts if len(tokenizer.encode(text)) > 30) == sorted(val)
    assert tokenizer.decode(tokenizer.encode("世界 🙂 <|endoftext|>")) == "世界 🙂 <|endoftext|>"


@pytest.mark.parametrize("per_document", [1, 20, 600])
@pytest.mark.parametrize("max_tokens", [1500, 4000, 9000])
def test_max_tokens_puts_no_validation_text_into_the_tokenizers_sample(tmp_path, monkeypatch, per_document, max_tokens):
    for name in ("build.CHUNK", "chunks.CHUNK", "chunks.PIECE", "encode.PIECE"):
        monkeypatch.setattr(f"nanopause.data.{name}", 1000)
    for name in ("chunks.LONG", "encode.LONG"):
        monkeypatch.setattr(f"nanopause.data.{name}", 5000)
    sample, train = [], bpe_training.train_tokenizer

    def watched(texts, size):
        sample[:] = texts
        return train(iter(sample), size)

    monkeypatch.setattr(bpe_training, "train_tokenizer", watched)
    words = [text[:70] for text in own_words(600)]
    for at in range(0, 600, per_document):
        (tmp_path / f"{at:03}.txt").write_text("".join(words[at : at + per_document]))
    keys = ["--train_tokenizer=300", "--val_fraction=0.1", "--max_tokens", max_tokens]
    run("prepare", tmp_path / "*.txt", "--out", tmp_path / "out", *keys)
    val, seen = " ".join(documents(tmp_path / "out", "val")), "".join(sample)
    assert len(open_dataset(tmp_path / "out").train) == max_tokens and len(seen) > max_tokens / 2
    assert [word for word in words if word in val] and not [word for word in words if word in val and word[:7] in seen]


def test_a_trained_tokenizer_has_its_size_and_a_bounded_sample_of_every_source(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "SPARE", 20_000)
    monkeypatch.setattr(bpe_training, "MAX_WORDS", 400)
    monkeypatch.setattr("nanopause.data.build.CHUNK", 2000)
    monkeypatch.setattr(chunks, "CHUNK", 2000)
    texts = own_words(600)
    sources = [write_jsonl(tmp_path / "a.jsonl", texts[:300]), write_jsonl(tmp_path / "b.jsonl", texts[300:])]
    keys = ["--val", write_jsonl(tmp_path / "v.jsonl", ["held"]), "--train_tokenizer"]
    run("prepare", *sources, "--out", tmp_path / "small", *keys, 300)
    run("prepare", *sources, "--out", tmp_path / "large", *keys, 5000)
    assert open_dataset(tmp_path / "small").tokenizer.vocab_size == 300
    tokenizer = open_dataset(tmp_path / "large").tokenizer
    learnt = np.array([len(tokenizer.encode(text)) == 30 for text in texts])
    assert learnt.sum() == 400 // 6 and 20 < learnt[:300].sum() < 46
