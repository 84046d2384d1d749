"""Reports on runs whose truth is known, because the test wrote their records."""

import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal, run, run_json

import compare
from nanopause.comparison.records import Run
from nanopause.comparison.report import make_report, row_of
from nanopause.comparison.text import as_markdown
from nanopause.comparison.verdict import verdict
from nanopause.evaluation.intervals import choose_units, t_quantile, text_margin
from nanopause.evaluation.loss import PIECE

STEPS, SLOPE = 40, -0.1  # the control's nats a doubling
JOB = dict(step=0, device="B200", ranks=8, code={"model.py": "a", "train.py": "b"}, compile=True, micro_batch=4)
RECORD = dict(format=2, id="x", model={}, data_fingerprint="d", val_fingerprint="v", tokenizer_fingerprint="t")
RECORD |= dict(start_weights=None, flops_by="count")
SIZES = np.random.default_rng(0).integers(20, 400, 60)


def pieces_with(losses):
    pieces = np.zeros(len(SIZES), PIECE)
    pieces["row"] = pieces["document"] = np.arange(len(SIZES))
    pieces["tokens"], pieces["nats"] = SIZES, SIZES * losses
    return pieces


def fake(name, loss, seed=0, cost=1.0, flops=None, job=None, record=None, **train):
    """`loss` is one number, or one for each document. `cost` is that of a step with the pause."""
    train = dict(steps=STEPS, pause_start=1.0, eval_tokens=100, data="data/a", seed=seed) | train
    steps, switch = train["steps"], round(train["pause_start"] * train["steps"])
    log = []
    for step in range(1, steps + 1):
        paused = max(0, step - switch)
        totals = dict(seconds=step + paused * (cost - 1), flops=step + paused * ((flops or cost) - 1))
        log.append(dict(step=step, tokens=step, free_pause=paused > 0, loss=9 + 2 * SLOPE * math.log2(step), **totals))
    pieces = pieces_with(loss) if np.ndim(loss) else None
    log[-1] |= dict(val_loss=float(np.average(loss + 0 * SIZES, weights=SIZES)), val_bpb=1.0)
    record = RECORD | dict(train=train, jobs=[JOB | (job or {})]) | (record or {})
    keys = dict(lr=0.02) | {key: value for key, value in train.items() if key not in ("seed", "data")}
    return Run(Path(f"/c/{name}_seed{seed}"), seed, keys, log, record, pieces)


def family(name, loss, seeds=(0, 1, 2), **keys):
    """Seeds differ by far more than any gain, and their differences hardly at all."""
    wobble = np.random.default_rng(list(name.encode())).normal(0, 1e-4, 10)
    return [fake(name, loss + 0.1 * seed + wobble[seed], seed, **keys) for seed in seeds]


def controls(**keys):
    return family("control", 3.0, **keys) + family("control_long", 3.0 + SLOPE, steps=2 * STEPS, **keys)


def save(runs, folder):
    for one in runs:
        place = folder / one.folder.name
        place.mkdir(parents=True)
        (place / "run.json").write_text(json.dumps(one.record))
        (place / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in one.log))
    return folder


@pytest.fixture
def reported(tmp_path, monkeypatch):
    """The rows by name and the verdict that the command gives for these runs, without the slow figure."""
    monkeypatch.setattr(compare, "draw", lambda *_: None)

    def report(runs):
        *rows, last = run_json("compare", "--out", tmp_path / "report", "--report", save(runs, tmp_path / "runs"))
        return {row["run"]: row for row in rows}, last["verdict"]

    return report


@pytest.mark.parametrize(
    ("freedom", "risk", "value"),
    [
        (1, 0.05, 12.7062),
        (2, 0.05, 4.3027),
        (3, 0.01, 5.8409),
        (4, 0.001, 8.6103),
        (29, 0.05, 2.0452),
        (120, 0.1, 1.6577),
    ],
)
def test_t_quantiles_match_the_tables(freedom, risk, value):
    assert t_quantile(freedom, risk) == pytest.approx(value, abs=1e-4)


def test_documents_of_one_size_give_the_textbook_interval():
    means = np.array([0.1, 0.4, 0.2, 0.9, 0.5])
    assert text_margin(7 * means, np.full(5, 7)) == pytest.approx(2.77645 * means.std(ddof=1) / 5**0.5, rel=1e-5)


def test_the_interval_over_documents_of_very_unequal_size_holds():
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens = np.ceil(rng.lognormal(4, 1.2, 30))
        nats = tokens * rng.normal(0, 0.1, 30) + rng.normal(0, np.sqrt(tokens))
        held += abs(nats.sum() / tokens.sum()) <= text_margin(nats, tokens)
    assert 940 <= held <= 990


def test_rows_stand_in_when_one_document_is_most_of_the_text():
    documents, rows = np.r_[np.zeros(50, int), np.arange(1, 31)], np.arange(80)
    assert choose_units(documents, rows, np.where(documents == 0, 100, 10))[0] == "rows"
    assert choose_units(documents, rows, np.where(documents == 0, 1, 50))[0] == "documents"


def test_the_papers_losses_give_the_papers_conclusions():
    runs = [fake("control", 2.8957), fake("longer", 2.8742, steps=60)]
    for name, start, loss in (("full", 0, 2.8673), ("42", 0.425, 2.8691), ("75", 0.75, 2.8756)):
        runs.append(fake(name, loss, pause_start=start, cost=1.57, flops=1.9))
    report = make_report(runs)
    rows = [row_of(report, arm) for arm in report.arms[2:]]
    assert [row["seconds"] for row in rows] == pytest.approx([1.57, 1.33, 1.14], abs=0.005)
    assert [row["at_equal_seconds"] for row in rows] == pytest.approx([-0.005, -0.012, -0.013], abs=1e-3)
    assert [row["at_equal_flops"] for row in rows] == pytest.approx([0.006, -0.005, -0.009], abs=1e-3)
    assert [round(100 * row["gain_kept"]) for row in rows] == [100, 94, 71]
    assert rows[0]["break_even"] == pytest.approx(0.024, abs=1e-3) and "-0.0045*" in as_markdown(report)
    assert [row["extrapolated"] for row in rows] == [["seconds", "flops"], ["flops"], []]
    assert "seeds were not tested" in verdict(report) and "0.0130 nats below" in verdict(report)
    assert "pays" not in as_markdown(report)


@pytest.mark.parametrize(("loss", "words"), [(2.8, "The pause pays"), (2.9, "within noise"), (2.95, "does not pay")])
def test_the_verdict_prices_the_time(loss, words):
    runs = controls() + family("pause", loss, pause_start=0, cost=2)
    assert words in verdict(make_report(runs))
    assert "No verdict at equal time" in verdict(make_report(runs[:3] + runs[6:]))


def test_the_interval_is_the_paired_t_interval_with_the_lines_error_in_it():
    longer, pause = np.array([2.9, 2.93, 2.88]), np.array([2.8, 2.81, 2.8])
    runs = [fake("control", 3.0, seed) for seed in range(3)]
    runs += [fake("control_long", loss, seed, steps=4 * STEPS) for seed, loss in enumerate(longer)]
    runs += [fake("pause", loss, seed, pause_start=0, cost=2) for seed, loss in enumerate(pause)]
    report, gaps = make_report(runs), pause - (3.0 + longer) / 2
    margin = 4.302653 * gaps.std(ddof=1) / 3**0.5
    row = row_of(report, report.arms[2])
    assert row["interval_seconds"] == pytest.approx([gaps.mean() - margin, gaps.mean() + margin])
    assert row["interval_from"] == ["seeds"] and "from seeds alone" in as_markdown(report)


def test_a_control_of_a_third_length_is_no_arm():
    between = family("between", 2.9, steps=60)  # loss is convex in tokens, so it lies below the line
    assert verdict(make_report(controls() + between + family("pause", 3.1, pause_start=0))).startswith(
        "The pause does not"
    )


def test_a_gain_on_one_document_alone_is_noise_however_well_the_seeds_agree():
    def says(gains):
        runs = [fake("control", 3 + 0 * gains, seed) for seed in range(3)]
        return verdict(make_report(runs + [fake("pause", 3 - gains, seed, pause_start=0) for seed in range(3)]))

    assert "within noise" in says(np.where(np.arange(60) == 7, 3.0, 0))
    assert "The pause pays" in says(np.full(60, 0.05))


def simulated(rng, gain, arms, rates, seeds, confirm=(), longer_seeds=None, cost=1.5):
    """At equal time, and with the best rates, every arm's true gain is `gain`. The last arm is far the noisiest."""
    luck, difficulty = rng.normal(0, 0.02, 10), rng.normal(0, 0.3, 60)
    truths = {"control": (0, 0.002, dict(steps=4)), "control_long": (SLOPE, 0.006, dict(steps=8))}
    for arm in range(arms):
        keys = dict(steps=4, pause_start=0, cost=cost, pause_window=arm)
        truths[f"arm{arm}"] = SLOPE * math.log2(cost) - gain, 0.006 if 0 < arm == arms - 1 else 0.001, keys
    runs = []
    tastes = defaultdict(lambda: rng.normal(0, 0.01, 60))  # which documents suit an arm at a rate, on every seed

    def train(name, lr, seed):
        level, noise, keys = truths[name]
        losses = 3 + level + luck[seed] + rng.normal(0, noise) + difficulty + tastes[name, lr]
        return fake(f"{name}@lr={lr}", losses + rng.normal(0, 0.005, 60), seed, lr=lr, **keys)

    for name in truths:
        own_seeds = longer_seeds if name == "control_long" and longer_seeds else seeds
        swept = [train(name, lr, seed) for lr in range(1, rates + 1) for seed in own_seeds]
        best = min(swept, key=lambda one: one.loss).keys["lr"]
        runs += swept + [train(name, best, seed) for seed in confirm]
    return make_report(runs)


@pytest.mark.parametrize(
    "design",
    [
        dict(arms=1, rates=1, seeds=[0, 1]),
        dict(arms=4, rates=1, seeds=[0, 1, 2]),
        dict(arms=2, rates=3, seeds=[0, 1, 2]),
        dict(arms=1, rates=4, seeds=[0], confirm=[1, 2, 3], cost=1.01),
        dict(arms=1, rates=1, seeds=[0, 1, 2], longer_seeds=[0], cost=1.1),
    ],
    ids=["two seeds", "several arms", "a sweep", "a sweep and fresh seeds", "one longer control"],
)
def test_with_no_true_gain_at_most_5_percent_of_reports_say_pays_and_a_clear_gain_is_found(design):
    rng = np.random.default_rng(0)
    assert sum(" pays" in verdict(simulated(rng, 0, **design)) for _ in range(200)) <= 10
    clear = 0.15 if len(design["seeds"]) == 2 else 0.04
    assert sum(" pays" in verdict(simulated(rng, clear, **design)) for _ in range(20)) >= 18


@pytest.mark.parametrize("fresh_seeds", [3, 6])
def test_a_control_whose_best_rate_was_missed_by_bad_luck_rarely_makes_an_arm_pay(fresh_seeds):
    """Both sides' best rates are truly level. The control is noisy, and its other rates are only a little worse."""
    rng = np.random.default_rng(0)

    def pays():
        runs = []
        for name, start, levels, noise in (("control", 1, [1.5, 0, 1.5, 1.5], 1), ("arm", 0, [0, 9, 9, 9], 0.3)):
            losses = 3 + 0.01 * rng.normal(levels, noise, (1 + fresh_seeds, 4))
            trials = [(0, lr) for lr in range(4)] + [(1 + seed, int(losses[0].argmin())) for seed in range(fresh_seeds)]
            runs += [fake(f"{name}@lr={lr}", losses[s, lr], s, lr=lr, steps=2, pause_start=start) for s, lr in trials]
        return " pays" in verdict(make_report(runs))

    assert sum(pays() for _ in range(400)) <= 20


def test_picking_the_best_and_adding_arms_each_widen_the_interval():
    def width(more):
        report = make_report(family("control", 3.0) + family("pause@lr=1", 2.9, pause_start=0, lr=1) + more)
        low, high = report.findings[0].at_equal["tokens"].interval
        return high - low

    wider = pytest.approx(width([]) * 6.2053 / 4.3027, rel=1e-4)  # t with two degrees of freedom, at 2.5% and at 5%
    assert width(family("pause@lr=2", 2.95, pause_start=0, lr=2)) == wider
    assert width(family("other", 2.95, pause_start=0.5)) == wider
    assert width(family("once", 2.95, seeds=[0], pause_start=0.5)) == width([])
    assert width(family("pause@lr=2", 2.95, seeds=[0], pause_start=0, lr=2)) != width([])


def test_a_badly_tuned_control_is_beaten_only_by_its_own_best(reported):
    runs = []
    for lr, control, pause in ((0.01, 3.1, 3.0), (0.02, 3.05, 2.98), (0.04, 2.95, 2.99)):
        runs += family(f"control@lr={lr}", control, lr=lr) + family(f"pause@lr={lr}", pause, lr=lr, pause_start=0)
    rows, said = reported(runs)
    assert rows["pause"]["at_equal_seconds"] == pytest.approx(0.03, abs=1e-3)
    assert (rows["pause"]["best"], rows["pause"]["best_at_edge"]) == ({"lr": 0.02}, [])
    assert [point["loss"] for point in rows["control"]["sweep"]] == pytest.approx([3.2, 3.15, 3.05], abs=1e-3)
    assert "at its best lr, the pause does not pay" in said and "the sweep's edge for control (lr=0.04)" in said


def test_fresh_seeds_alone_decide_after_a_sweep(reported):
    runs = [fake("control@lr=0.1", 3.1, lr=0.1), fake("control@lr=0.2", 3.2, lr=0.2)]
    runs += [fake("pause@lr=0.1", 2.0, lr=0.1, pause_start=0), fake("pause@lr=0.2", 3.0, lr=0.2, pause_start=0)]
    runs += family("control@lr=0.1", 3, (1, 2, 3), lr=0.1) + family(
        "pause@lr=0.1", 2.99, (1, 2, 3), lr=0.1, pause_start=0
    )
    row = reported(runs)[0]["pause"]
    assert row["paired_seeds"] == [1, 2, 3] and row["at_equal_tokens"] == pytest.approx(-0.01, abs=1e-3)


@pytest.mark.parametrize("cost", [0.99, 1.0, 1.02])
@pytest.mark.parametrize("longer_seeds", [0, 1, 3])
def test_split_depth_gets_a_verdict_in_its_own_name_at_about_the_controls_cost(cost, longer_seeds):
    split = family("split", 2.965, pause_start=0, state_layers=2, cost=cost, flops=1.0)
    report = make_report(controls()[: 3 + longer_seeds] + split)
    row = row_of(report, report.arms[-1])
    assert verdict(report).startswith("Split depth pays here") and "pause " not in verdict(report)
    assert (
        row["extrapolated"] == []
        and row["interval_seconds"][0] < -0.035 - SLOPE * math.log2(cost) < row["interval_seconds"][1]
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(adam_lr=0.02), "adam_lr=0.02"),
        (dict(precision="fp8"), "precision=fp8"),
        (dict(soft_cap=30), "soft_cap=30"),
        (dict(record=dict(model=dict(head_dim=7, second_token=0.2))), "second_token=0.2"),
        (dict(job=dict(code={"model.py": "fork", "train.py": "b"})), "the code (model.py)"),
        (dict(job=dict(compile=False)), "compile=False"),
        (dict(data="data/b", record=dict(data_fingerprint="other")), "the data (data/b)"),
        (dict(init_from="out/base", record=dict(start_weights="c0ffee")), "the starting weights (out/base)"),
        (dict(record=dict(changes=[dict(step=9, key="lr", before=0.04)])), "lr changed from 0.04 at step 9"),
        (dict(record=dict(changes=[dict(step=9, key="data", before="e")])), "data changed at step 9"),
    ],
)
def test_whatever_else_differs_is_named_and_the_pause_is_not_credited(reported, change, named):
    rows, said = reported(controls() + family("mixed", 2.8, pause_start=0.5, **change))
    assert named in rows["mixed"]["differs"] and named in said and "pause_start=0.5" in said
    assert said.startswith("The arm mixed") and "the pause" not in said.lower()


def test_a_fork_and_the_stock_code_are_two_arms_though_every_key_is_the_same(reported):
    fork = family("fork", 2.9, pause_start=0.5, job=dict(code={"model.py": "z", "train.py": "b", "new.py": "c"}))
    rows, said = reported(family("base", 3.0, pause_start=0.5) + fork)
    assert rows["fork"]["differs"] == ["the code (model.py)"] and "fork, with all that it changes, pays" in said


def test_runs_of_format_1_are_compared_with_each_other_and_differ_from_later_ones_in_their_code():
    old = dict(record=dict(jobs=[dict(step=0, device="B200", ranks=8, commit="abc")]))
    assert verdict(make_report(controls(**old) + family("pause", 2.9, pause_start=0, **old))).startswith(
        "The pause pays"
    )
    (finding,) = make_report(controls(**old) + family("pause", 2.9, pause_start=0)).findings
    assert finding.differs == ["pause_start=0", "the code (files that format 1 did not record)"]


def test_an_edit_between_seeds_leaves_each_pair_fair(reported):
    later = dict(seeds=[2], job=dict(code={"model.py": "edited"}))
    runs = controls(seeds=[0, 1]) + family("pause", 2.8, [0, 1], pause_start=0)
    rows, said = reported(runs + controls(**later) + family("pause", 2.8, pause_start=0, **later))
    assert rows["pause"]["seeds"] == 3 and said.startswith("The pause pays")


def test_runs_with_no_seed_in_common_are_still_compared(reported):
    rows, said = reported(family("control", 3.0) + family("pause", 2.5, (3, 4, 5), pause_start=0))
    assert rows["pause"]["at_equal_tokens"] == pytest.approx(-0.2, abs=1e-3) and "pays" in said


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(record=dict(val_fingerprint="other")), "different validation tokens"),
        (dict(record=dict(tokenizer_fingerprint="other")), "different tokenizers"),
        (dict(record=dict(model=dict(seq_len=64))), "seq_len is 256 there and 64 here"),
        (dict(batch_tokens=512), "batch_tokens"),
        (dict(record=dict(format=1, val_fingerprint=None, data_fingerprint="other")), "the data differs"),
        (dict(record=dict(format=1, val_fingerprint=None), eval_tokens=50), "eval_tokens"),
        (dict(pause_start=1), "with the same seed"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused_with_the_reason(tmp_path, change, reason):
    folder = save([fake("a", 3.0), fake("b", 3.0, **dict(pause_start=0) | change)], tmp_path)
    assert reason in refusal("compare", "--out", tmp_path, "--report", folder)


@pytest.mark.parametrize("slow_steps", [[1], [20], range(0, 80, 4), range(5, 35), "a whole run"])
def test_stalls_in_the_control_move_no_verdict(slow_steps):
    runs = controls() + family("pause", 2.95, pause_start=0.5, cost=3)
    before = verdict(make_report(runs))
    for one in runs[:1] if slow_steps == "a whole run" else runs[:6]:
        for entry in one.log:
            slow = range(1, 99) if slow_steps == "a whole run" else slow_steps
            entry["seconds"] += 100 * sum(step <= entry["step"] for step in slow)
    assert verdict(make_report(runs)) == before and "does not pay" in before


def test_other_hardware_gets_no_verdict_at_equal_time(reported):
    rows, said = reported(controls() + family("pause", 2.5, pause_start=0, job=dict(device="H100")))
    assert rows["pause"]["at_equal_seconds"] is None and rows["pause"]["at_equal_flops"] < 0
    assert "different hardware (8 x B200; 8 x H100)" in said and "At equal FLOPs" in said and "pays" not in said


def test_mixing_the_two_counts_of_flops_is_said():
    old = dict(record=dict(flops_by="formula"))
    assert "two ways" in as_markdown(make_report(controls(**old) + family("pause", 2.9, pause_start=0)))
    assert "two ways" not in as_markdown(make_report(controls(**old) + family("pause", 2.9, pause_start=0, **old)))


def test_labels_are_distinct_and_stay_text(tmp_path):
    names = ["a|b", "lr_$LR_$WD", "_hidden", "<b>*x*<b>", "two\nlines"]
    runs = [fake(name, 3 - 0.01 * i, pause_start=1 - 0.1 * i) for i, name in enumerate(names)]
    folders = [save(runs, tmp_path / "one"), save([fake("a|b", 2.9, lr=1)], tmp_path / "two")]
    table = run("compare", "--out", tmp_path / "report", "--report", *folders).strip().split("\n\n")[0]
    labels = [line.split(" | ")[0][2:].strip() for line in table.splitlines()[2:]]
    assert sorted(labels) == [
        r"\<b\>\*x\*\<b\>",
        r"\_hidden",
        r"lr\_\$LR\_\$WD",
        r"one/a\|b",
        r"two/a\|b",
        r"two\\nlines",
    ]
    assert (tmp_path / "report/report.png").stat().st_size > 10_000
