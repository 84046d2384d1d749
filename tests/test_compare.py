import json

import pytest
from helpers import assert_same_run, prose, refusal, run, run_json, write_jsonl

import train
from nanopause.evaluation.report import Arm, Report, read_arms


def arm(name, losses, seconds=1.0, flops=1.0, steps=100, pause_start=1.0):
    final = dict(val_bpb=1.0, tokens=steps, seconds=seconds, flops=flops, free_pause=pause_start < 1)
    logs = {seed: [final | dict(val_loss=loss)] for seed, loss in enumerate(losses)}
    return Arm(name, dict(steps=steps, pause_start=pause_start), logs, {"8 x B200"})


def test_the_papers_losses_give_the_papers_conclusions():
    report = Report(
        [
            arm("control", [2.8957]),
            arm("longer", [2.8742], 1.5, 1.5, steps=150),
            arm("full", [2.8673], 1.57, 1.9, pause_start=0),
            arm("42", [2.8691], 1.33, 1.52, pause_start=0.425),
            arm("75", [2.8756], 1.14, 1.23, pause_start=0.75),
        ]
    )
    rows = report.rows[2:]
    assert [row["at_equal_seconds"] for row in rows] == pytest.approx([-0.005, -0.012, -0.013], abs=1e-3)
    assert [row["at_equal_flops"] for row in rows] == pytest.approx([0.006, -0.005, -0.009], abs=1e-3)
    assert [round(100 * row["gain_kept"]) for row in rows] == [100, 94, 71]
    assert rows[0]["break_even"] == pytest.approx(0.024, abs=1e-3) and "-0.0045*" in report.table()
    assert [row["extrapolated"] for row in rows] == [["seconds", "flops"], ["flops"], []]
    assert "may pay here, on one seed" in report.verdict()


@pytest.mark.parametrize(("loss", "words"), [(2.8, "pays here"), (2.901, "within noise"), (2.99, "does not pay")])
def test_the_verdict_weighs_the_noise(loss, words):
    arms = [
        arm("control", [3.0, 3.002]),
        arm("long", [2.9], 2, 2, steps=200),
        arm("pause", [loss], 2, 2, pause_start=0),
    ]
    assert words in Report(arms).verdict() and "± 0.0014" in Report(arms).table()
    assert "No verdict" in Report(arms[::2]).verdict()


@pytest.fixture
def short(flags, tmp_path):
    """Eight steps, which with twelve for the longer control stay within an epoch."""
    run("prepare", write_jsonl(tmp_path / "a.jsonl", prose(200)), "--out", tmp_path / "data")
    return [*flags, "--steps=8", f"--data={tmp_path / 'data'}"]


def test_no_step_is_trained_twice_even_when_interrupted_and_branches_equal_straight_runs(short, tmp_path, monkeypatch):
    step, calls, out = train.take_step, [], tmp_path / "compare"
    monkeypatch.setattr(train, "take_step", lambda *arguments: calls.extend(arguments[4:]) or step(*arguments))
    plan = run("compare", *short, "--out", out, "--control_seeds=1", "--plan")
    assert not out.exists() and "control_seed0, step 3" in plan and "In all" in plan
    assert run("compare", *short, "--out", out, "--control_seeds=1", "--max_minutes=1e-9") == ""
    *rows, verdict = run_json("compare", *short, "--out", out, "--control_seeds=1")
    assert len(calls) == 2 * 8 + 6 + 2 * (8 + 5 + 2)
    names = ["full", "switch_42", "switch_75"]
    assert [row["run"] for row in rows] == ["control", "control_long", *names, *(f"{name}_shared" for name in names)]
    assert rows[0]["seeds"] == 2 and rows[1]["flops"] == pytest.approx(1.5) and rows[2]["flops"] > rows[3]["flops"] > 1
    assert verdict["verdict"] in (out / "report.md").read_text() and (out / "report.png").stat().st_size > 10_000
    run("train", *short, "--pause_start=0.425", "--shared_ffn", f"--out={tmp_path / 'straight'}")
    assert_same_run(out / "switch_42_shared_seed0", tmp_path / "straight")


def test_own_arms_run_one_at_a_time_and_can_be_added_later(short, tmp_path):
    keys = [
        *short,
        "--out",
        tmp_path / "c",
        "--arm",
        "token: pause_start=0.5 pause_from_token=True",
        "--arm",
        "hot: lr=0.1",
    ]
    assert "--only=control_seed0" in refusal("compare", *keys, "--only=token")
    for only in ("hot_seed0", "0", "token"):
        run("compare", *keys, "--only", only)
    assert sorted(path.name for path in (tmp_path / "c").iterdir()) == ["control_seed0", "hot_seed0", "token_seed0"]
    assert "| late " in run("compare", *keys, "--arm", "late: pause_start=0.625")
    assert json.loads((tmp_path / "c/late_seed0/run.json").read_text())["jobs"][0]["step"] == 4
    assert "pause_start" in refusal("compare", *keys, "--arm", "idle: shared_ffn=True")
    assert "batch_tokens" in refusal("compare", *keys, "--arm", "big: batch_tokens=384")


def test_seeds_of_one_arm_are_joined_however_a_number_was_written(short, tmp_path):
    run("compare", *short, "--out", tmp_path, "--only=full")
    run("train", *short, "--pause_start=0.0", "--seed=1", f"--out={tmp_path / 'again'}")
    assert [list(arm.logs) for arm in read_arms([tmp_path / "full_seed0", tmp_path / "again"])] == [[0, 1]]


def test_only_some_runs_repeating_data_is_refused(flags, tmp_path):
    assert "only some runs would repeat data" in refusal("compare", *flags, "--steps=6", "--out", tmp_path)


@pytest.mark.parametrize("change", ["--eval_tokens=50", "--batch_tokens=96", "data", "--max_minutes=1e-9", None])
def test_the_report_takes_any_finished_runs_that_can_be_compared(trained, flags, short, tmp_path, change):
    run(
        "train",
        *flags,
        "--pause_start=1",
        f"--out={tmp_path / 'base'}",
        short[-1] if change == "data" else change or "--seed=0",
    )
    arguments = ["--out", tmp_path / "report", "--report", tmp_path / "base", trained]
    if change:
        expected = "not finished" if "minutes" in change else change.strip("-").split("=")[0]
        assert expected in refusal("compare", *arguments)
    else:
        assert "| straight " in run("compare", *arguments)
