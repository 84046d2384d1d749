import io
import json
import math
import random
import zipfile
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import VARIANTS, prose, random_model, refusal, run, run_json, save_model, serving, write_jsonl

from nanopause.data.tokenizer import get_tokenizer
from nanopause.errors import UserError
from nanopause.evaluation import core
from nanopause.evaluation.harness import NanopauseLM
from nanopause.evaluation.options import Option, score_options
from nanopause.runs.log import read_log

BYTES = get_tokenizer("bytes")


@torch.no_grad()
def logprobs(model, tokens):
    """Of each token after the first, and whether it was the likeliest."""
    tokens = torch.tensor(tokens)
    logits = model(tokens[None, :-1])[0]
    return logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0], logits.argmax(1) == tokens[1:]


def rolling(model, text):
    tokens = [256, *text.encode()]
    return sum(logprobs(model, tokens[at : at + 33])[0].sum().item() for at in range(0, len(tokens) - 1, 32))


@pytest.fixture
def saved(tmp_path):
    model = random_model(**VARIANTS["pause"])
    return model, save_model(model, tmp_path / "model")


@pytest.mark.parametrize("step", [4, 12])
def test_on_its_own_validation_tokens_it_equals_the_trainer(flags, tmp_path, step):
    run("train", *flags, f"--out={tmp_path}", "--save_at=4")
    entry = read_log(tmp_path)[step - 1]
    expected = dict(loss=entry["val_loss"], bpb=entry["val_bpb"], tokens=285)
    assert run_json("eval", tmp_path / f"step_{step:06d}", "--device=cpu") == [pytest.approx(expected, abs=1e-6)]


@pytest.mark.parametrize("length", [1, 32, 33, 500])
def test_each_token_of_a_text_is_scored_once(saved, tmp_path, length):
    model, folder = saved
    (tmp_path / "a.txt").write_text(text := ("a cat\n" * 100)[:length], newline="\r\n")
    nats = -rolling(model, text)
    expected = dict(loss=nats / length, bpb=nats / length / math.log(2), tokens=length)
    assert run_json("eval", folder, "--text", tmp_path / "a.txt", "--micro_batch=3") == [
        pytest.approx(expected, rel=1e-5)
    ]


def test_bits_per_byte_leaves_end_of_text_out_and_counts_bytes(tmp_path, bpe):
    tokenizer, texts = get_tokenizer(str(bpe)), ["the 世界", "naïve cat"]
    model = random_model(vocab_size=300)
    run(
        "prepare",
        write_jsonl(tmp_path / "t.jsonl", prose(3)),
        "--val",
        write_jsonl(tmp_path / "v.jsonl", texts),
        "--tokenizer",
        bpe,
        "--out",
        tmp_path / "data",
    )
    (score,) = run_json("eval", save_model(model, tmp_path / "model", tokenizer), "--data", tmp_path / "data")
    nats = -sum(logprobs(model, [0, *tokenizer.encode(text)])[0].sum().item() for text in texts)
    assert score["bpb"] == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)


def test_another_tokenizer_is_refused(tmp_path, bpe, data, flags):
    folder = save_model(random_model(vocab_size=300), tmp_path / "model", get_tokenizer(str(bpe)))
    assert "different tokenizers" in refusal("eval", folder, "--data", data)
    assert "different tokenizers" in refusal("train", *flags, f"--init_from={folder}", f"--out={tmp_path / 'run'}")


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_batched_options_with_shared_prefixes_equal_one_at_a_time(variant):
    model, rng, groups = random_model(**variant, vocab_size=3), random.Random(0), []
    for _ in range(30):
        prefix = rng.choices(range(3), k=rng.randint(1, 36))
        rows = [prefix + rng.choices(range(3), k=rng.randint(1, 8)) for _ in range(rng.randint(1, 4))]
        groups.append([Option(row, rng.randint(0, min(len(row) - 1, 10))) for row in rows])
    for group, results in zip(groups, score_options(model, groups), strict=True):
        for (tokens, scored), result in zip(group, results, strict=True):
            found, hits = (x[len(x) - scored :] for x in logprobs(model, tokens[-32:]))
            assert result == (pytest.approx(found.sum().item(), abs=1e-4), hits.all())


def test_core_prompts_follow_nanochats_rules():
    def shown(kind, items, shots=0, delimiter=" "):
        options = core.Task("t", kind, shots, delimiter, 0, items).options(1, BYTES)
        assert all(tokens[0] == 256 for tokens, _ in options)
        return [(BYTES.decode(tokens[:-scored]), BYTES.decode(tokens[-scored:])) for tokens, scored in options]

    items = [dict(query=f"q{i}", choices=["no way", f"not {i}"], gold=1) for i in range(9)]
    shots = "".join(f"q{i}: not {i}\n\n" for i in random.Random(1235).sample([0, *range(2, 9)], 3))
    assert shown("multiple_choice", items, 3, ": ") == [(shots + "q1: no", " way"), (shots + "q1: no", "t 1")]
    items = [dict(context_options=["a cat", "a hat"], continuation="sat", gold=0)] * 2
    assert shown("schema", items) == [("a c", "at sat"), ("a h", "at sat")]
    assert shown("language_modeling", [dict(context=" the \n", continuation="end")] * 2, 1) == [
        ("the end\n\nthe", " end")
    ]


def test_core_from_a_downloaded_bundle(saved, tmp_path):
    model, folder = saved
    likelier = [max("xy", key=lambda c: rolling(model, f"{i} {c}")) for i in range(8)]
    items = [
        dict(query=str(i), choices=["x", "y"], gold=("xy" if i < 6 else "yx").index(c)) for i, c in enumerate(likelier)
    ]
    task = dict(label="pick", dataset_uri="a/pick.jsonl", num_fewshot=[0], icl_task_type="multiple_choice")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as bundle:
        bundle.writestr("eval_bundle/core.yaml", yaml.dump(dict(icl_tasks=[task])))
        bundle.writestr("eval_bundle/eval_meta_data.csv", "\ufeffEval Task,Random baseline\r\npick,50\r\n")
        bundle.writestr("eval_bundle/eval_data/a/pick.jsonl", "\n".join(map(json.dumps, items)))
    assert "--download" in refusal("eval", folder, "--core", tmp_path / "core")
    with serving(lambda path: (200, {}, archive.getvalue())) as address:
        core.download_bundle(tmp_path / "core", address)
    score, mean = run_json("eval", folder, "--core", tmp_path / "core")
    assert (score["correct"], score["centred"], score["stderr"]) == (6, 0.5, pytest.approx(0.1531, abs=1e-4))
    assert mean == dict(task="mean of 1 tasks", centred=0.5, centred_stderr=2 * score["stderr"])
    assert [core.pooled([score] * 22, whole)["task"] for whole in (True, False)] == ["CORE", "mean of 22 tasks"]


def test_core_with_max_items_draws_its_shots_from_the_items_that_it_keeps(monkeypatch):
    items, seen = [dict(query=f"q{i}", choices=["y", "n"], gold=0) for i in range(50)], []
    monkeypatch.setattr(core, "score_options", lambda *given: seen.append(given[1]) or score_options(*given))
    for limit in (10, 1):
        assert (
            core.score_task(random_model(), BYTES, core.Task("t", "multiple_choice", 2, " ", 0, items), limit)["items"]
            == limit
        )
    for groups, kept in zip(seen, (10, 3), strict=True):
        shots = "".join(f"q{i} y\n\n" for i in random.Random(1234).sample(range(1, kept), 2))
        assert BYTES.decode(groups[0][0].tokens) == shots + "q0 y"


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_the_adapter_gives_what_hflm_gives_on_the_export(tmp_path, bpe, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    tokenizer, texts = get_tokenizer(str(bpe)), ["", "a", "the c", "the cat ", *prose(4), " ".join(prose(12))]
    model = random_model(**VARIANTS["pause"], vocab_size=300, seq_len=16, context=32).bfloat16().float()
    run("convert", save_model(model, tmp_path / "run", tokenizer), "--export", tmp_path / "hf")
    ours = NanopauseLM(model, tokenizer)
    theirs = HFLM(str(tmp_path / "hf"), trust_remote_code=True, dtype="float32", device="cpu", batch_size=4)

    pairs = requests(*[(text, ending) for text in texts for ending in ("at sat on", " a mat", " 世界 x")])
    assert ours.loglikelihood(pairs) == [(pytest.approx(p, abs=1e-4), hit) for p, hit in theirs.loglikelihood(pairs)]

    (said,) = ours.generate_until(requests((texts[-1], dict(max_gen_toks=9))))
    arguments = [
        dict(until=[said[-1], "\n\n"], max_gen_toks=9, do_sample=False, temperature=0.7),
        dict(until="at", max_new_tokens=5, num_beams=1),
        dict(max_tokens=20, temperature=0.5, top_k=1),
    ]
    prompts = requests(*[(text, keys) for text in texts for keys in arguments])
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    with pytest.raises(UserError, match="num_beams=10"):
        ours.generate_until(requests(("a", dict(num_beams=10, do_sample=True))))

    theirs.add_bos_token = False  # or it opens a text with end-of-text twice, and scores the second
    wholes = requests(*[(text,) for text in texts])
    assert ours.loglikelihood_rolling(wholes) == pytest.approx(theirs.loglikelihood_rolling(wholes), rel=1e-5)


@pytest.mark.parametrize("eagerness", [1, 3])
def test_beam_search_finds_what_hflm_finds(tmp_path, monkeypatch, eagerness):
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    model = random_model(**VARIANTS["pause"], tie_embeddings=False, seq_len=16, context=32)
    model.head.weight.data[128:256] = 0  # so that it writes ASCII
    model.head.weight.data[BYTES.eot] *= eagerness  # and, at 3, often ends early
    model = model.bfloat16().float()
    run("convert", save_model(model, tmp_path / "run", BYTES), "--export", tmp_path / "hf")
    ours = NanopauseLM(model, BYTES)
    theirs = HFLM(str(tmp_path / "hf"), trust_remote_code=True, dtype="float32", device="cpu")

    greedy = ours.generate_until(requests(*[(text, dict(max_gen_toks=12)) for text in prose(6)]))
    arguments = [dict(num_beams=10, until=["</s>"]), dict(num_beams=3, until=[max(greedy, key=len)[2]])]
    prompts = requests(*[(text, dict(keys, max_gen_toks=12)) for keys in arguments for text in prose(6)])
    found = ours.generate_until(prompts)
    assert found == theirs.generate_until(prompts)
    assert found[:6] != greedy


def test_lm_eval_runs_each_request_type(saved, tmp_path, monkeypatch):
    model, folder = saved
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    docs = []
    for text in ("a cat", "a text that is longer than the seq_len of 32"):
        tokens = [256, *text.encode()][-26:]
        for _ in range(6):
            tokens.append(model(torch.tensor([tokens]))[0, -1].argmax().item())
        said = BYTES.decode(tokens[-6:])
        gold = max((0, 1), key=lambda i: logprobs(model, [256, *f"{text} {'xy'[i]}".encode()][-33:])[0][-2:].sum())
        docs.append(dict(text=text, gold=gold, said=said))
    write_jsonl(tmp_path / "docs.jsonl", docs)
    common = dict(
        dataset_path="json", dataset_kwargs=dict(data_files=dict(test=str(tmp_path / "docs.jsonl"))), test_split="test"
    )
    tasks = dict(
        pick=dict(output_type="multiple_choice", doc_to_target="gold", doc_to_choice=["x", "y"], metric="acc"),
        roll=dict(output_type="loglikelihood_rolling", doc_to_target="text", metric="bits_per_byte"),
        write=dict(output_type="generate_until", doc_to_target="said", metric="exact_match"),
    )
    tasks["write"]["generation_kwargs"] = dict(until=["\n\n"], max_gen_toks=6, do_sample=False)
    for name, keys in tasks.items():
        metrics = dict(metric_list=[dict(metric=keys.pop("metric"))])
        (tmp_path / f"{name}.yaml").write_text(
            yaml.dump(dict(task=name, doc_to_text="text", **common, **keys, **metrics))
        )
    results = {r["task"]: r for r in run_json("eval", folder, "--lm_eval=pick,roll,write", "--include_path", tmp_path)}
    nats = -sum(NanopauseLM(model, BYTES).loglikelihood_rolling(requests(*[(doc["text"],) for doc in docs])))
    bits = nats / math.log(2) / sum(len(doc["text"]) for doc in docs)
    assert (results["pick"]["acc"], results["write"]["exact_match"]) == (1, 1)
    assert results["roll"]["bits_per_byte"] == pytest.approx(bits, rel=1e-5)


def test_the_embeddings_statistics(tmp_path):
    model = random_model(**VARIANTS["pause"])
    model.predict_embedding.data = 100 * model.embed.weight.data[ord(",")]
    (found,) = run_json("eval", save_model(model, tmp_path / "pause"), "--embedding")
    assert (found["nearest_tokens"][0], found["nearest_cosines"][0], found["norm_percentile"]) == (",", 1, 100)
    assert (
        found["rms"] == pytest.approx(model.predict_embedding.norm().item() / 32**0.5)
        and 10 / 32 < found["top_10_energy"] < 1
    )
    assert (tmp_path / "pause/embedding.png").read_bytes().startswith(b"\x89PNG")
    assert "no predict_embedding" in refusal("eval", save_model(random_model(), tmp_path / "control"), "--embedding")
