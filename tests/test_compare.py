import json
import shutil

import pytest
from helpers import ROOT, assert_same_run, prose, refusal, run, run_json, write_jsonl

import compare
from nanopause.comparison.figure import draw
from nanopause.runs.log import read_log
from nanopause.runs.record import read_record

SWEEP = ["--sweep", "lr=0.001,0.02", "--arm", "late: pause_start=0.5"]


@pytest.fixture(scope="module")
def short(flags, tmp_path_factory):
    """Eight steps, which with twelve for the longer control stay within an epoch."""
    folder = tmp_path_factory.mktemp("short")
    run("prepare", write_jsonl(folder / "a.jsonl", prose(200)), "--out", folder / "data")
    return [*flags, "--steps=8", "--n_layer=2", "--eval_every=0", "--eval_tokens=100", f"--data={folder / 'data'}"]


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Drawing takes a second, so only the tests that look at it ask for it."""
    monkeypatch.setattr(compare, "draw", lambda *_: None)


def steps_trained(out):
    """By every job of every run, each of which goes on to the start of the next."""
    return sum(
        read_log(path.parent)[-1]["step"] - read_record(path.parent)["jobs"][0]["step"]
        for path in out.glob("*/run.json")
    )


def folders(out):
    return sorted(path.name for path in out.iterdir() if path.is_dir())


def test_no_step_is_trained_twice_even_when_interrupted_and_branches_equal_straight_runs(short, tmp_path):
    out = tmp_path / "compare"
    plan = run("compare", *short, "--out", out, "--control_seeds=1", "--plan")
    assert not out.exists() and "control_seed0, step 3" in plan and "In all" in plan
    assert run("compare", *short, "--out", out, "--control_seeds=1", "--max_minutes=1e-9") == ""
    *rows, verdict = run_json("compare", *short, "--out", out, "--control_seeds=1")
    assert steps_trained(out) == 2 * 8 + 6 + 2 * (8 + 5 + 2) and not list(out.glob("*/log_replaced.jsonl"))
    names = ["full", "switch_42", "switch_75"]
    assert [row["run"] for row in rows] == ["control", "control_long", *names, *(f"{name}_shared" for name in names)]
    assert rows[0]["seeds"] == 2 and rows[1]["flops"] == pytest.approx(1.5) and rows[2]["flops"] > rows[3]["flops"] > 1
    assert rows[1]["seconds"] == pytest.approx(1.5) and rows[3]["differs"] == ["pause_start=0.425"]
    low, high = rows[3]["interval_tokens"]
    assert low < rows[3]["at_equal_tokens"] < high and "seeds" not in rows[3]["interval_from"]
    assert "seeds were not tested" in verdict["verdict"] and verdict["verdict"] in (out / "report.md").read_text(
        "utf-8"
    )
    run("train", *short, "--pause_start=0.425", "--shared_ffn", f"--out={tmp_path / 'straight'}")
    assert_same_run(out / "switch_42_shared_seed0", tmp_path / "straight")


def test_own_arms_run_one_at_a_time_and_can_be_added_later(short, tmp_path):
    keys = [*short, "--out", tmp_path, "--arm", "token: pause_start=0.5 pause_from_token=True", "--arm", "hot: lr=0.1"]
    assert "--only=control_seed0" in refusal("compare", *keys, "--only=token")
    for only in ("hot_seed0", "0", "token"):
        run("compare", *keys, "--only", only)
    assert folders(tmp_path) == ["control_seed0", "hot_seed0", "token_seed0"]
    assert "| late " in run("compare", *keys, "--arm", "late: pause_start=0.625")
    assert read_record(tmp_path / "late_seed0")["jobs"][0]["step"] == 4


def test_a_sweep_branches_exactly_and_then_repeats_each_sides_best_on_fresh_seeds(short, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "draw", draw)
    out = tmp_path / "compare"
    keys = [*short, "--out", out, *SWEEP, "--arm", "rare: pause_start=0.25", "--once=rare", "--confirm_seeds=1,2"]
    plan = run("compare", *keys, "--plan")
    assert "control@lr=0.02_seed0, step 4" in plan and "late@best_seed2" in plan
    assert "waits for the sweep" in refusal("compare", *keys, "--only=late@best_seed2")
    run("compare", *keys, "--only=control@lr=0.02")
    assert folders(out) == ["control@lr=0.02_seed0"]

    rows = run_json("compare", *keys)
    control, _, late, rare, _ = rows
    assert control["best"] == late["best"] == {"lr": 0.02} and control["best_at_edge"] == ["lr"]
    losses = [read_log(out / f"late@lr={lr}_seed0")[-1]["val_loss"] for lr in (0.001, 0.02)]
    assert [point["loss"] for point in late["sweep"]] == losses
    assert (late["paired_seeds"], rare["paired_seeds"], rare["differs"]) == ([1, 2], [0], ["pause_start=0.25"])
    assert steps_trained(out) == 4 * (8 + 6 + 4) + 6 and (out / "report.png").stat().st_size > 10_000
    run("train", *short, "--pause_start=0.5", "--lr=0.001", f"--out={tmp_path / 'straight'}")
    assert_same_run(out / "late@lr=0.001_seed0", tmp_path / "straight")

    monkeypatch.setattr(compare, "draw", lambda *_: None)
    again = run_json("compare", "--out", tmp_path / "again", "--report", out)
    assert sorted(again, key=str) == sorted(rows, key=str)


def test_a_sweep_keeps_earlier_runs_and_survives_a_rate_that_diverges(short, tmp_path):
    keys = [*short, "--out", tmp_path, "--arm", "late: pause_start=0.5"]
    run("compare", *keys, "--only=control")
    for _ in range(2):
        text = run("compare", *keys, "--sweep", "adam_lr=0.003,1e30")
        assert text.count("diverged") == 3 and "nats" in text.splitlines()[-1]
    assert "control_seed0" in folders(tmp_path) and "control@adam_lr=0.003_seed0" not in folders(tmp_path)


def planned(*arguments):
    lines = run("compare", *arguments, "--plan").splitlines()[2:]
    return {cells[2].strip(): cells[3].strip() for line in lines if len(cells := line.split("|")) > 3}


def test_sweeps_multiply_and_one_of_the_pauses_keys_shares_a_control(short, tmp_path):
    plan = planned(*short, "--out", tmp_path, *SWEEP, "--sweep", "state_layers=1,2", "--n_layer=3")
    assert len(plan) == 2 * 4 and plan["late@lr=0.001@state_layers=2_seed0"] == "control@lr=0.001_seed0, step 4"
    plan = planned(*short, "--out", tmp_path, "--schedules=0.75", "--sweep", "cooldown=0.5,0.25")
    assert plan["control@cooldown=0.25_seed0"] == "control@cooldown=0.5_seed0, step 4"
    assert plan["switch_75@cooldown=0.25_seed0"] == "control@cooldown=0.25_seed0, step 6"


def test_schedules_that_round_alike_get_folders_of_their_own(short, tmp_path):
    plan = planned(*short, "--out", tmp_path, "--schedules=0.425,0.421,0.425", "--with_shared_ffn=False")
    assert list(plan)[2:] == ["switch_42_seed0", "switch_0.421_seed0"]


def test_all_arms_keep_the_controls_precision_and_compiling(short, tmp_path, monkeypatch):
    def choices(*more):
        seen = []
        monkeypatch.setattr(
            compare, "train", lambda settings, *_: seen.append((settings.precision, settings.compile)) or True
        )
        monkeypatch.setattr(compare, "branch_point", lambda job: None)
        monkeypatch.setattr(compare, "write_report", lambda *_: None)
        run("compare", *short, "--out", tmp_path, "--arm", "wide: d_ffn=4096", *more)
        return set(seen)

    run("compare", *short, "--out", tmp_path / "begun", "--precision=bf16", "--only=control")
    assert choices("--out", tmp_path / "begun", "--seeds=1") == {("bf16", False)}
    control_flops = read_log(tmp_path / "begun/control_seed0")[-1]["flops"]
    monkeypatch.setattr("nanopause.devices.fast_path.REPAYS_COMPILING", 1.2 * control_flops)
    assert choices() == {("fp32", False)}


@pytest.mark.parametrize(
    ("flags_given", "words"),
    [
        (["--arm", "idle: shared_ffn=True"], "add pause_start"),
        (["--arm", "big: batch_tokens=384"], "batch_tokens"),
        (["--arm", "Control: lr=1"], "a new name"),
        (["--arm", "open: lr='1"], "quotation"),
        (["--arm", "same: lr=0.02"], "the same run"),
        (["--sweep", "lr"], "its values"),
        (["--sweep", "lrr=1,2"], "did you mean lr"),
        (["--sweep", "lr=1,fast"], "a number"),
        (["--sweep", "seed=1,2"], "--seeds"),
        (["--sweep", "batch_tokens=96,192"], "must share"),
        (["--sweep", "lr=1,2", "--arm", "hot: lr=3"], "which is swept"),
        (["--sweep", "lr=1,2", "--confirm_seeds=0,1"], "seed 0"),
        (["--confirm_seeds=1,2"], "--sweep"),
        (["--once=control"], "choose among"),
        (["--longer=20"], "only some runs would repeat data"),
    ],
)
def test_a_plan_that_makes_no_sense_gets_one_line(short, tmp_path, flags_given, words):
    assert words in refusal("compare", *short, "--out", tmp_path, *flags_given, "--plan")


def test_seeds_of_one_arm_are_joined_however_a_number_was_written(short, tmp_path):
    run("compare", *short, "--out", tmp_path, "--only=full")
    run("train", *short, "--pause_start=0.0", "--seed=1", f"--out={tmp_path / 'again'}")
    row, _ = run_json("compare", "--out", tmp_path, "--report", tmp_path / "full_seed0", tmp_path / "again")
    assert (row["run"], row["seeds"]) == ("full", 2)


def test_an_annealed_branch_is_known_for_what_it_is(trained, flags, tmp_path):
    run("train", *flags, f"--resume_from={trained}/step_000009", "--lr=0.005", f"--out={tmp_path / 'annealed'}")
    _, row, _ = run_json("compare", "--out", tmp_path, "--report", trained, tmp_path / "annealed")
    assert row["differs"] == ["lr=0.005", "lr changed from 0.02 at step 9"] and row["seconds"] == 1


@pytest.mark.parametrize(("change", "words"), [("--eval_tokens=50", "eval_tokens"), ("data", "validation tokens")])
def test_real_runs_on_other_validation_tokens_are_refused(trained, flags, short, tmp_path, change, words):
    run("train", *flags, f"--out={tmp_path / 'base'}", short[-1] if change == "data" else change)
    assert words in refusal("compare", "--out", tmp_path, "--report", tmp_path / "base", trained)


def test_one_run_and_unfinished_runs_are_drawn_with_no_verdict(trained, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "draw", draw)
    run("train", *flags, "--pause_start=1", "--max_minutes=1e-9", f"--out={tmp_path / 'begun'}")
    shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "old")
    for name, runs in dict(alone=[trained], mixed=[tmp_path / "begun", trained], old=[tmp_path / "old"]).items():
        *rows, last = run_json("compare", "--out", tmp_path / "reports" / name, "--report", *runs)
        assert last["verdict"].startswith("No verdict") and len(rows) == len(runs)
        assert (tmp_path / "reports" / name / "report.png").stat().st_size > 10_000
    assert (rows[0]["step"], rows[0]["steps"], rows[0]["loss"]) == (2, 5, read_log(tmp_path / "old")[-1]["val_loss"])
    assert json.loads((tmp_path / "reports/old/report.jsonl").read_text().splitlines()[0]) == rows[0]
