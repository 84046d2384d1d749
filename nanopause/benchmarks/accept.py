"""Every fast path, checked and timed, in four stages. Each has its own processes, so a hang loses only that one."""

import json
import math
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from nanopause import source
from nanopause.benchmarks.measure import Row
from nanopause.runs.log import read_log

# The second at which each stage is stopped, so time that one does not use goes to the next. The first two time nothing
# and spend most of theirs compiling, so they run side by side.
DEADLINES = {"cuda": dict(kernels=215, job=215, training=425, decoding=530)}
DEADLINES["cpu"] = dict(kernels=150, job=150, training=250, decoding=290)
FORMS = ["--forms=transformers, all full", "--forms=control", "--forms=pause"]
SMALL = ["--n_layer=2", "--full_every=2", "--seq_len=128", "--batch_tokens=512", "--micro_batch=4"]
SHAPES = {  # of the speed stages, and of the short job
    "cuda": (["config/paper_1b.py"], ["config/small_21m.py"]),
    "cpu": (SMALL, [*SMALL, "--n_layer=1"]),
}
RUNNING: set[subprocess.Popen[str]] = set()


class Place(NamedTuple):
    device: str
    ranks: int
    scratch: Path
    log: Path  # of all that the stage says
    deadline: float


class StageFailed(Exception):
    """A stage's process failed or ran out of time."""


def output_of(place: Place, script: str, *words: str, ranks: int = 1) -> Iterator[str]:
    """The lines that one of our scripts prints."""
    command, env = source.command(script, *words)
    if ranks > 1:
        command[1:1] = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
    if place.device == "cpu":
        env["TRITON_INTERPRET"] = "1"
    with (
        place.log.open("a") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True, env=env,
            cwd=place.scratch, start_new_session=True,
        ) as process,
    ):  # fmt: skip
        timer = threading.Timer(place.deadline - time.monotonic(), stop, [process])
        RUNNING.add(process)
        timer.start()
        yield from process.stdout or ()
        process.wait()
        timer.cancel()
        RUNNING.discard(process)
    if time.monotonic() >= place.deadline:
        raise StageFailed(f"{script}.py ran out of time; see {place.log}")
    if process.returncode:
        last = [line for line in place.log.read_text(errors="replace").splitlines() if line.strip()][-1:]
        raise StageFailed(
            f"{script}.py ended with status {process.returncode} ({''.join(last)[:200]}); see {place.log}"
        )


def stop(process: subprocess.Popen[str]) -> None:
    """Gently first, since only torchrun can end its ranks."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(8)
        os.killpg(process.pid, signal.SIGKILL)


def bench_rows(command: str, words: list[str], place: Place) -> Iterator[Row]:
    ranks = place.ranks if command == "train" else 1
    shape = SHAPES[place.device][0]
    for line in output_of(place, "bench", command, *shape, *words, f"--device={place.device}", "--json", ranks=ranks):
        if line.startswith("{"):
            yield json.loads(line)


def verdict(name: str, holds: bool, seen: str) -> Row:
    return dict(check=name, seen=seen, result="ok" if holds else "FAILED")


def short_job(place: Place) -> Iterator[Row]:
    """On Python's standard library: stop after a step, resume through the switch, and sample."""
    list(output_of(place, "prepare", "--out=data"))
    words = [*SHAPES[place.device][1], f"--device={place.device}", "--data=data", "--out=run", "--compile"]
    words += ["--steps=40", "--warmup_steps=4", "--pause_start=0.25", "--eval_tokens=32768", "--eval_every=0"]
    if place.device == "cuda":
        words += [f"--batch_tokens={8192 * place.ranks}", "--micro_batch=4"]

    list(output_of(place, "train", *words, "--max_minutes=1e-9", ranks=place.ranks))
    log = read_log(place.scratch / "run")
    yield verdict("train.py stops and saves", len(log) == 1, f"{len(log)} step on {place.ranks} ranks")

    list(output_of(place, "train", *words, ranks=place.ranks))
    log = read_log(place.scratch / "run")
    learnt = len(log) == 40 and log[-1]["free_pause"] and log[-1]["val_loss"] < 0.75 * log[0]["loss"]
    yield verdict("it resumes and learns through the switch", learnt, f"{log[0]['loss']:.2f} to {log[-1]['loss']:.2f}")

    sampling = ["run", f"--device={place.device}", "--prompt=def ", "--max_new_tokens=32", "--top_p=0.9", "--json"]
    (line,) = output_of(place, "sample", *sampling)
    sample = json.loads(line)
    mean = sum(sample["logprobs"]) / len(sample["logprobs"])
    yield verdict("sample.py beats guessing", mean > -math.log(257), f"{sample['text']!r}")


def bench_accept(device: torch.device, out: Path) -> Iterator[Row]:
    kind = "cuda" if device.type == "cuda" else "cpu"
    ranks = torch.cuda.device_count() if kind == "cuda" else 1
    training = [*FORMS, "--seconds=2", "--rounds=2"]
    training += [f"--batch_tokens={65_536 * ranks}"] if kind == "cuda" else ["--micro_batches=4"]
    decoding = ["--batches=1", f"--contexts={1024 if kind == 'cuda' else 64}", "--new_tokens=32", "--rounds=2"]
    decoding += [f"--forms={name}" for name in ("standard", "pause", "pause, edited", "pause, int8")]
    rounds: list[dict[str, Callable[[Place], Iterator[Row]]]] = [
        dict(kernels=partial(bench_rows, "check", []), job=short_job),
        dict(training=partial(bench_rows, "train", training)),
        dict(decoding=partial(bench_rows, "decode", decoding)),
    ]
    rows: queue.Queue[Row | None] = queue.Queue()
    started = time.monotonic()

    def run_stage(name: str, stage: Callable[[Place], Iterator[Row]], scratch: Path) -> None:
        (log := out.resolve() / f"{name}.log").write_text("")
        try:
            for row in stage(Place(kind, ranks, scratch, log, started + DEADLINES[kind][name])):
                rows.put(dict(stage=name) | row)
        except Exception as error:
            rows.put(dict(stage=name, result=f"FAILED: {error}"))
        finally:
            rows.put(None)

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch, (out / "rows.jsonl").open("w") as saved:
        try:
            for stages in rounds:
                for name, stage in stages.items():
                    threading.Thread(target=run_stage, args=(name, stage, Path(scratch).resolve()), daemon=True).start()
                for _ in stages:
                    for row in iter(rows.get, None):
                        print(json.dumps(row), file=saved, flush=True)
                        yield row
        finally:
            for process in list(RUNNING):  # after Ctrl-C, which does not reach them
                stop(process)
