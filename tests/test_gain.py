"""eval.py --against."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import prose, random_model, refusal, run, run_json, save_model, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

from nanopause.data.dataset import open_dataset
from nanopause.data.loader import as_rows
from nanopause.data.tokenizer import get_tokenizer
from nanopause.evaluation.gain import contexts
from nanopause.evaluation.lens import by_layer

HOSTILE = '</div><script>alert("x")</script><img src=x onerror=y> &amp; <!-- Привет 世界 🙂 שלום\n\ttab'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return [
        save_model(random_model(1, free_pause=True), folder / "<i>run"),
        "--against",
        save_model(random_model(2), folder / "control"),
    ]


class Page(HTMLParser):
    """A page's tags and attributes, and the text of its coloured spans."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.spans, self.inside = set(), set(), [], False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        self.inside = "title" in dict(attributes)
        if self.inside:
            self.spans.append([dict(attributes), ""])

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, data):
        if self.inside:
            self.spans[-1][1] += data


@pytest.mark.parametrize("seed", range(5))
def test_position_and_repetition_follow_what_the_model_could_read(seed):
    rng = np.random.default_rng(seed)
    rows = as_rows(rng.integers(0, 9, (rng.integers(1, 5), rng.integers(2, 40))), eot=0)
    expected = []
    for inputs, targets in zip(rows.inputs, rows.targets, strict=True):
        read = []
        for token, target in zip(inputs, targets, strict=True):
            read = [token] if token == 0 else [*read, token]
            expected.append((len(read), target in read))
    assert list(zip(*contexts(rows), strict=True)) == expected


def test_the_gain_is_the_difference_of_the_two_losses_and_each_split_adds_up_to_it(pair, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", prose(30, seed=3))
    run("prepare", write_jsonl(tmp_path / "train.jsonl", prose(5)), "--val", val, "--out", tmp_path / "data")
    data = ["--data", tmp_path / "data"]
    (result,), (mine,), (theirs,) = (run_json("eval", *names, *data) for names in (pair, pair[:1], pair[2:]))
    assert result["gain"] == pytest.approx(theirs["loss"] - mine["loss"]) and result["tokens"] == mine["tokens"]
    assert result["interval"][0] < result["gain"] < result["interval"][1] and result["paired_by"] == "documents"
    for split in ("by_position", "by_frequency", "by_repetition"):
        assert sum(group["tokens"] for group in result[split]) == result["tokens"] and len(result[split]) > 1
        assert sum(group["part"] for group in result[split]) == pytest.approx(result["gain"])
    assert run_json("eval", *pair, *data, "--micro_batch=3")[0]["interval"] == pytest.approx(
        result["interval"], abs=1e-5
    )
    assert run_json("eval", pair[0], "--against", pair[0], *data)[0]["interval"] == [0, 0]


def test_a_run_is_scored_on_its_own_data_with_its_training_frequencies(trained):
    text = run("eval", trained, "--against", trained / "step_000006")
    assert "Frequency is in the training data" in text and "| occurred before " in text


@pytest.mark.parametrize("with_bpe", [False, True])
def test_the_page_holds_the_text_as_text_and_fetches_nothing(pair, bpe, tmp_path, with_bpe):
    if with_bpe:
        tokenizer = get_tokenizer(str(bpe))
        both = [random_model(seed, vocab_size=tokenizer.vocab_size) for seed in (1, 2)]
        pair = [
            save_model(both[0], tmp_path / "a", tokenizer),
            "--against",
            save_model(both[1], tmp_path / "b", tokenizer),
        ]
    (tmp_path / "<u>.txt").write_text(HOSTILE, encoding="utf-8")
    (result,) = run_json("eval", *pair, "--text", tmp_path / "<u>.txt", "--html", tmp_path / "new/page.html")
    page = Page(tmp_path / "new/page.html")
    assert "".join(text for _, text in page.spans).replace("↵", "") == HOSTILE and result["paired_by"] == "rows"
    assert page.tags.isdisjoint({"script", "img", "link", "i", "u"}) and page.attributes.isdisjoint({"src", "href"})
    gains = [float(re.match(r"gain (\S+):", attributes["title"])[1]) for attributes, _ in page.spans]
    assert sum(gains) == pytest.approx(result["gain"] * result["tokens"], abs=0.02)
    assert all(
        ("33,113,181" in span[0]["style"]) == (gain > 0) for span, gain in zip(page.spans, gains, strict=True) if gain
    )


@pytest.mark.parametrize(
    ("keys", "streams"),
    [
        ({}, [["single stream"]] * 3),
        (dict(free_pause=True), [["state", "prediction"]] * 2 + [["prediction"]]),
        (dict(free_pause=True, state_layers=2), [["state"], ["state"], ["prediction"]]),
    ],
)
def test_each_layers_streams_go_through_the_head(data, keys, streams):
    model, dataset = random_model(**keys), open_dataset(data)
    layers = by_layer(model, dataset, 8)
    assert [list(layer) for layer in layers] == streams
    tokens = torch.from_numpy(dataset.val.read(0, 9).astype(np.int64))
    with torch.no_grad():
        assert layers[-1][streams[-1][0]] == pytest.approx(
            F.cross_entropy(model(tokens[None, :8])[0], tokens[1:]).item()
        )

        # A first block that adds nothing leaves the state as the token's embedding.
        model.blocks[0].attn.o.weight.zero_()
        model.blocks[0].ffn.down.weight.zero_()
        expected = F.cross_entropy(model.logits(model.norm(model.embed(tokens[:8]))), tokens[1:]).item()
    assert by_layer(model, dataset, 8)[0][streams[0][0]] == pytest.approx(expected)


def test_text_that_the_tokenizer_lost_is_flagged(tmp_path):
    inner = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "cat": 2}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.save(str(tmp_path / "tokenizer.json"))
    folder = save_model(random_model(vocab_size=3), tmp_path / "model", get_tokenizer(str(tmp_path / "tokenizer.json")))
    (tmp_path / "a.txt").write_text("cat мир cat", encoding="utf-8")
    for more in ([], ["--against", folder]):
        assert "lost" in run_json("eval", folder, "--text", tmp_path / "a.txt", *more)[0]["caveat"]


def test_what_cannot_be_paired_is_refused(pair, bpe, data, tmp_path):
    other = save_model(random_model(vocab_size=300), tmp_path / "bpe", get_tokenizer(str(bpe)))
    assert "different tokenizers" in refusal("eval", *pair[:2], other, "--data", data)
    assert "seq_len" in refusal(
        "eval", *pair[:2], save_model(random_model(seq_len=16), tmp_path / "short"), "--data", data
    )
    assert "add --against" in refusal("eval", pair[0], "--html", tmp_path / "a.html")
    assert "--against" in refusal("eval", *pair, "--embedding")
