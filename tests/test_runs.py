import errno
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_close_run,
    assert_same_run,
    finish,
    prose,
    refusal,
    run,
    run_json,
    said,
    spawn,
    tensors,
    wait_until,
    write_jsonl,
)

import train
from nanopause.data.dataset import open_dataset
from nanopause.runs import tensors as tensor_files
from nanopause.runs.checkpoint import open_checkpoint, saved_steps
from nanopause.runs.log import append_entry, read_log
from nanopause.runs.record import read_record

ONE_STEP = "--max_minutes=1e-9"


def test_stopping_after_every_step_equals_an_unbroken_run(trained, flags, tmp_path):
    for step in range(1, 13):
        run("train", *flags, f"--out={tmp_path}", ONE_STEP)
        assert saved_steps(tmp_path)[-1] == step
    assert_same_run(tmp_path, trained)
    assert "has finished" in said("train", *flags, f"--out={tmp_path}")


# Each child is forked from one warm process, and gets SIGKILL just before its n-th write, rename or deletion in `out`.
KILLER = """
import os, signal, sys, torch._dynamo, train
train.flops_per_token(train.Config(), True)  # loads what every child would
out, kills = sys.argv[-1].partition("=")[2], 0
def kill_at(n):
    def hook(event, arguments):
        nonlocal n
        if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.chmod") and out in str(arguments[0]):
            if "/.code/nanopause" in str(arguments[0]) or "/.code/config" in str(arguments[0]):
                return
            n -= event != "open" or arguments[1] != "r"
            if n == 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
for n in [*range(2, 32), -1]:
    if (child := os.fork()) == 0:
        kill_at(n)
        train.main()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9), status
    kills += status == -9
print(kills)
"""


def test_kill_9_at_any_moment_loses_nothing(trained, flags, tmp_path):
    kills, _ = finish(spawn("-c", KILLER, *flags, "--save_every=1", "--keep=1", f"--out={tmp_path}"))
    assert int(kills) > 20 and saved_steps(tmp_path) == [9, 12]
    assert_same_run(tmp_path, trained)


def test_a_torn_log_is_cut_back_to_the_checkpoint(trained, flags, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("step_000012"))
    (out / "log.jsonl").write_bytes((out / "log.jsonl").read_bytes()[:-30])
    run("train", *flags, f"--out={out}")
    assert_same_run(out, trained)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_on_a_step_boundary_and_a_live_job_holds_its_folder(flags, tmp_path, number):
    arguments = [*flags, "--steps=100000", f"--out={tmp_path}"]
    process = spawn("train.py", *arguments)
    wait_until(lambda: read_log(tmp_path), process)
    message = refusal("train", *arguments)
    process.send_signal(number)
    finish(process)
    assert "another job" in message and saved_steps(tmp_path) == [read_log(tmp_path)[-1]["step"]]


def test_resuming_on_another_micro_batch_and_moved_data_sees_the_same_batches(trained, flags, data, tmp_path):
    run("train", *flags, f"--out={tmp_path / 'run'}", ONE_STEP)
    moved = shutil.copytree(data, tmp_path / "moved")
    run("train", *flags, f"--out={tmp_path / 'run'}", "--micro_batch=2", f"--data={moved}", "--keep=5")
    assert_close_run(tmp_path / "run", trained)


def test_resuming_holds_no_more_tensors_than_starting(flags, tmp_path, monkeypatch):
    step, held = train.take_step, []

    def counted(*arguments):
        result = step(*arguments)
        gc.collect()
        storages = (x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        held.append(sum({id(storage): storage.nbytes() for storage in list(storages)}.values()))
        return result

    monkeypatch.setattr(train, "take_step", counted)
    run("train", *flags, f"--out={tmp_path}", ONE_STEP)
    starting = held[-1]
    run("train", *flags, f"--out={tmp_path}", ONE_STEP)
    assert held[-1] < 1.01 * starting


def test_a_used_folder_refuses_other_settings_and_other_data(trained, flags, tmp_path):
    message = refusal("train", *flags, f"--out={trained}", "--lr=0.5", "--window=6")
    assert "lr is 0.02 there and 0.5 here" in message and "window is 5 there and 6 here" in message
    run("prepare", write_jsonl(tmp_path / "other.jsonl", prose(30, seed=5)), "--out", tmp_path / "other")
    assert "the data in" in refusal("train", *flags, f"--out={trained}", f"--data={tmp_path / 'other'}")
    logged_only = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("step_*"))
    assert "seed is 0 there" in refusal("train", *flags, f"--out={logged_only}", "--seed=1")


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        (6, ["--shared_ffn", "--pause_window=2", "--pause_from_token"]),
        (3, ["--pause_start=0.25"]),
        (6, ["--state_layers=2"]),
        (6, ["--steps=18", "--pause_start=1"]),
        (9, ["--steps=24", "--pause_start=0.25"]),
    ],
)
def test_a_branch_equals_the_straight_run(trained, flags, tmp_path, step, changes):
    parent = trained / f"step_{step:06d}"
    run("train", *flags, *changes, f"--out={tmp_path / 'branch'}", f"--resume_from={parent}")
    run("train", *flags, *changes, f"--out={tmp_path / 'straight'}")
    assert_same_run(tmp_path / "branch", tmp_path / "straight")
    assert read_log(tmp_path / "branch")[step]["seconds"] > open_checkpoint(parent).facts["totals"]["seconds"] > 0


@pytest.mark.parametrize(
    ("step", "change", "expected"),
    [
        (6, "--pause_start=0.25", "part after 3 steps"),
        (9, "--shared_ffn", "shared_ffn is False there"),
        (6, "--seed=1", "seed is 0 there"),
        (12, "--steps=18", "steps is 12 there and 18 here"),
        (6, "--steps=4", "has done 6 steps"),
    ],
)
def test_a_branch_whose_past_would_differ_is_refused(trained, flags, tmp_path, step, change, expected):
    assert expected in refusal("train", *flags, change, f"--out={tmp_path}", f"--resume_from={trained}/step_{step:06d}")


@pytest.mark.parametrize(("start", "straight"), [(0.5, 0.25), (0.75, 0.75), (0, 0), (1, 1)])
def test_a_finished_run_goes_on_from_its_cooldown_with_its_switch_where_it_was(flags, tmp_path, start, straight):
    run("train", *flags, f"--pause_start={start}", f"--out={tmp_path / 'short'}", "--keep=1", "--precision=bf16")
    longer = [*flags, f"--pause_start={start}", "--steps=24", f"--resume_from={tmp_path / 'short'}"]
    text = said("train", *longer, f"--out={tmp_path / 'long'}", ONE_STEP)
    assert "short/step_000009" in text and "precision=bf16 and not fp32" in text
    assert ("pause_start=0.25 and not 0.5" in text) == (start != straight)
    shutil.rmtree(tmp_path / "short")
    run("train", *longer, f"--out={tmp_path / 'long'}")
    run(
        "train", *flags, f"--pause_start={straight}", "--steps=24", "--precision=bf16", f"--out={tmp_path / 'straight'}"
    )
    assert_same_run(tmp_path / "long", tmp_path / "straight")


def test_a_branch_from_the_cooldown_can_itself_go_on(flags, tmp_path):
    run("train", *flags, "--pause_start=1", f"--out={tmp_path / 'a'}")
    run("train", *flags, "--pause_start=0.75", f"--out={tmp_path / 'b'}", f"--resume_from={tmp_path}/a/step_000009")
    run("train", *flags, "--pause_start=0.75", f"--out={tmp_path / 'c'}", f"--resume_from={tmp_path}/b", "--steps=16")
    assert saved_steps(tmp_path / "b") == [9, 12] and len(read_log(tmp_path / "c")) == 16


def test_a_branch_may_anneal_on_other_data_at_another_rate_and_records_it(trained, flags, tmp_path, bpe):
    for name, tokenizer in (("other", "bytes"), ("bpe", bpe)):
        source = write_jsonl(tmp_path / "a.jsonl", prose(90, seed=5))
        run("prepare", source, "--out", tmp_path / name, "--tokenizer", tokenizer)
    branch = [*flags, f"--resume_from={trained}/step_000009", "--lr=0.001", f"--out={tmp_path / 'run'}"]
    assert "cannot branch" in refusal("train", *branch, f"--data={tmp_path / 'bpe'}")
    for stop in (ONE_STEP, "--max_minutes=None"):
        run("train", *branch, f"--data={tmp_path / 'other'}", stop)
    record, parent = read_record(tmp_path / "run"), read_record(trained)
    assert record["changes"] == [
        dict(step=9, key="lr", before=0.02),
        dict(step=9, key="data", before=parent["data_fingerprint"]),
    ]
    assert record["inherited_jobs"] == parent["jobs"] and [job["step"] for job in record["jobs"]] == [9, 10]
    assert [entry["lr"] for entry in read_log(tmp_path / "run")[8:]] == pytest.approx([0.02, 0.0007, 0.0004, 0.0001])


@pytest.mark.parametrize("lost", ["run.json", "a line of the log", "the text of run.json", "all checkpoints"])
def test_no_line_of_a_log_is_lost_whatever_else_is(trained, flags, tmp_path, lost):
    out = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("step_000012"))
    lines = (out / "log.jsonl").read_bytes().splitlines()
    if lost == "run.json":
        (out / "run.json").unlink()
    elif lost == "the text of run.json":
        (out / "run.json").write_text("{")
    elif lost == "a line of the log":
        lines[2] = b"\xff\0" + lines[2]
        (out / "log.jsonl").write_bytes(b"\n".join(lines))
    else:
        for path in out.glob("step_*"):
            shutil.rmtree(path)
    run("train", *flags, f"--out={out}", ONE_STEP)
    assert set(lines) <= {line for path in out.glob("log*.jsonl") for line in path.read_bytes().splitlines()}
    expected = {"a line of the log": [1, 2, *range(4, 11)], "all checkpoints": [*range(1, 13)]}.get(
        lost, [*range(1, 11)]
    )
    assert [entry["step"] for entry in read_log(out)] == expected


def test_someone_elses_log_is_left_alone(flags, tmp_path):
    (tmp_path / "log.jsonl").write_text("mine")
    assert "another --out" in refusal("train", *flags, f"--out={tmp_path}")
    assert (tmp_path / "log.jsonl").read_text() == "mine"


def test_a_checkpoint_that_was_moved_and_linked_resumes_and_stays(trained, flags, tmp_path):
    out = tmp_path / "run"
    run("train", *flags, f"--out={out}", ONE_STEP)
    (out / "step_000001").symlink_to((out / "step_000001").rename(tmp_path / "archive"))
    run("train", *flags, f"--out={out}", "--save_every=1", "--keep=1")
    assert saved_steps(out) == [1, 9, 12] and open_checkpoint(tmp_path / "archive").step == 1
    assert_same_run(out, trained)


def test_the_last_steps_loss_is_kept_for_each_validation_document(trained, data):
    pieces, tokens = np.load(trained / "val_pieces.npy"), open_dataset(data).val.read(0, 301)
    assert pieces["nats"].sum() / pieces["tokens"].sum() == pytest.approx(read_log(trained)[-1]["val_loss"])
    expected = np.bincount((tokens[:-1] == 256).cumsum() - 1)
    assert np.bincount(pieces["document"], pieces["tokens"]).tolist() == expected.tolist()


def test_a_fine_tune_on_short_rows_keeps_the_models_context(trained, data, tmp_path):
    keys = ["--steps=2", "--batch_tokens=64", "--device=cpu", f"--data={data}", f"--init_from={trained}"]
    for seq_len, context in ((8, 32), (64, 64)):
        for stop in (ONE_STEP, "--max_minutes=None"):
            run("train", *keys, f"--seq_len={seq_len}", f"--out={tmp_path / str(seq_len)}", stop)
        config = open_checkpoint(tmp_path / str(seq_len)).config
        assert (config.seq_len, config.windows(1)) == (seq_len, [context])


def test_init_from_takes_shape_and_weights_only(trained, data, tmp_path):
    keys = ["--steps=1", "--batch_tokens=64", "--lr=0", "--adam_lr=0", "--pause_start=0", "--device=cpu"]
    keys += [f"--data={data}", f"--init_from={trained}"]
    run("train", *keys, f"--out={tmp_path / 'a'}")
    torch.testing.assert_close(tensors(tmp_path / "a"), tensors(trained), rtol=0, atol=0)
    assert tensors(tmp_path / "a", "optimizer")["embed.weight.step"] == 1 and len(read_log(tmp_path / "a")) == 1
    assert "does not fit" in refusal("train", *keys, f"--out={tmp_path / 'b'}", "--n_layer=2")
    assert "init_from" in refusal("train", *keys, f"--out={tmp_path / 'a'}", f"--init_from={trained}/step_000009")


def test_a_run_resumes_after_its_init_from_is_gone(trained, data, tmp_path):
    source = shutil.copytree(trained / "step_000003", tmp_path / "source")
    keys = ["--steps=3", "--batch_tokens=64", "--shared_ffn", "--device=cpu", f"--data={data}", f"--init_from={source}"]
    run("train", *keys, f"--out={tmp_path / 'whole'}")
    run("train", *keys, f"--out={tmp_path / 'broken'}", ONE_STEP)
    shutil.rmtree(source)
    run("train", *keys, f"--out={tmp_path / 'broken'}")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_branch_into_its_own_folder_is_refused(trained, flags):
    assert "of its own" in refusal("train", *flags, f"--out={trained}", f"--resume_from={trained}/step_000003")


def test_pruning_spares_save_at_even_when_a_later_job_omits_it(flags, tmp_path):
    run("train", *flags, f"--out={tmp_path}", "--save_at=1", ONE_STEP)
    run("train", *flags, f"--out={tmp_path}", "--save_every=2", "--save_at=5")
    assert saved_steps(tmp_path) == [1, 5, 9, 10, 12]


def test_a_full_disk_leaves_the_last_checkpoint_good(trained, flags, tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run("train", *flags, f"--out={tmp_path}", "--keep=1", ONE_STEP)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "save_file", full)
        assert "No space left" in refusal("train", *flags, f"--out={tmp_path}", "--keep=1")
    assert saved_steps(tmp_path) == [1] and not (tmp_path / ".saving").exists()
    run("train", *flags, f"--out={tmp_path}")
    assert_same_run(tmp_path, trained)


@pytest.mark.parametrize(
    "file", ["model.safetensors", "optimizer.safetensors", "optimizer.json", "config.json", "tokenizer_spec.json"]
)
@pytest.mark.parametrize("damage", ["cut", "zeroed", "gone"])
def test_a_damaged_checkpoint_is_named_with_the_way_back(trained, flags, tmp_path, file, damage):
    out = shutil.copytree(trained, tmp_path / "my run")
    path = out / "step_000012" / file
    content = path.read_bytes()[:-20] + b"\0" * 20 * (damage == "zeroed")
    path.unlink() if damage == "gone" else path.write_bytes(content)
    message = refusal("train", *flags, f"--out={out}")
    assert "step_000012" in message and "step_000009" in message
    subprocess.run(message.split("`")[1], shell=True, check=True)
    run("train", *flags, f"--out={out}")
    assert_same_run(out, trained)


def test_a_checkpoint_runs_no_code_and_an_unknown_format_is_refused(trained, data, flags, tmp_path):
    moved = shutil.copytree(trained / "step_000012", tmp_path / "moved")
    assert {path.suffix for path in moved.iterdir()} == {".json", ".safetensors"}
    assert run_json("sample", moved, "--max_new_tokens=3") == run_json("sample", trained, "--max_new_tokens=3")
    (moved / "model.safetensors").write_bytes(pickle.dumps({"embed.weight": torch.ones(1)}))
    assert "damaged" in refusal("sample", moved)
    for path in (moved / "config.json", shutil.copytree(data, tmp_path / "data") / "meta.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "format 99" in refusal("sample", moved)
    assert "format 99" in refusal("train", *flags, f"--data={tmp_path / 'data'}")


def test_format_1_opens_whole(tmp_path):
    """Users have files like these. Never make them again: every later version must open them as they are."""
    stored = shutil.copytree(ROOT / "tests/format_1", tmp_path / "stored")
    data = open_dataset(stored / "data")
    assert data.tokenizer.decode(data.val.read(0, 100)) == "A pause costs nothing."
    (score,) = run_json("eval", stored / "run", "--data", stored / "data", "--device=cpu")
    assert score["loss"] == pytest.approx(read_log(stored / "run")[-1]["val_loss"], abs=1e-5)
    run("train", stored / "settings.py", f"--data={stored / 'data'}", f"--out={stored / 'run'}")
    expected = json.loads((stored / "losses.json").read_text())
    assert [entry["loss"] for entry in read_log(stored / "run")] == pytest.approx(expected, abs=1e-4)
    assert len(set(np.diff([entry["flops"] for entry in read_log(stored / "run")]))) == 1  # counted as it began


def test_format_2_opens_whole_and_this_code_computes_what_it_did(tmp_path):
    """As format 1's: never make these again. Its probe holds every later version to the function that it recorded."""
    stored = shutil.copytree(ROOT / "tests/format_2/run", tmp_path / "run")
    checkpoint, keys = (
        open_checkpoint(stored),
        [ROOT / "tests/format_1/settings.py", "--shared_ffn=False", "--state_layers=1"],
    )
    assert checkpoint.facts["format"] == 2 and checkpoint.is_same_function(checkpoint.model(), checkpoint.weights())
    run("train", *keys, f"--data={ROOT / 'tests/format_1/data'}", f"--out={stored}")
    expected = json.loads((ROOT / "tests/format_2/losses.json").read_text())
    assert [entry["loss"] for entry in read_log(stored)] == pytest.approx(expected, abs=1e-4)


def test_a_run_saves_and_ends_well_when_wandbs_service_is_killed(trained, flags, tmp_path, monkeypatch):
    def broken(*_, **__):
        raise BrokenPipeError

    service = SimpleNamespace(log=broken, finish=broken)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: service))
    assert said("train", *flags, f"--out={tmp_path}", "--wandb=project").count("without Weights & Biases") == 1
    assert_same_run(tmp_path, trained)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_log_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "log.jsonl").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*log\.jsonl"):
        append_entry(tmp_path, dict(step=1))
