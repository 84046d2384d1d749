"""The speed of preparing data and of scoring CORE, each beside the plain way to do it."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import tiktoken
import torch

from nanopause import source
from nanopause.benchmarks.baselines import qwen3
from nanopause.benchmarks.measure import Options, Row, once
from nanopause.data.build import read_texts
from nanopause.data.tokenizer import Tokenizer, get_tokenizer
from nanopause.data.workers import cores
from nanopause.decode.generation import for_inference
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.errors import UserError, require
from nanopause.evaluation.core import Task, read_tasks, score_task
from nanopause.model import GPT, Config


def own_batch_call(tokenizer: Tokenizer) -> Callable[[list[str]], Any]:
    if tokenizer.spec["kind"] == "tiktoken":
        return partial(tiktoken.get_encoding(tokenizer.spec["name"]).encode_ordinary_batch, num_threads=cores())
    if tokenizer.spec["kind"] == "hf":
        return require("tokenizers", "hf").Tokenizer.from_buffer(tokenizer.files["tokenizer.json"]).encode_batch_fast
    return tokenizer.encode_batch


def bench_prepare(sources: list[str], options: Options) -> Iterator[Row]:
    """All of prepare.py, from files to synced shards, against the tokenizer alone on text that is already in memory."""
    texts, cpu = read_texts(sources), torch.device("cpu")
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    encode = own_batch_call(get_tokenizer(options.tokenizer))

    def tokenize() -> None:
        for start in range(0, len(texts), 1000):
            encode(texts[start : start + 1000])

    def prepare() -> None:
        with tempfile.TemporaryDirectory() as out:
            command, env = source.command("prepare", *sources, f"--out={out}", f"--tokenizer={options.tokenizer}")
            subprocess.run(command, env=env, check=True)

    times = [(once(tokenize, cpu), once(prepare, cpu)) for _ in range(options.rounds)]
    alone, whole = map(median, zip(*times, strict=True))
    rates = dict(tokenizer_mb_per_s=megabytes / alone, prepare_mb_per_s=megabytes / whole, share=alone / whole)
    yield dict(tokenizer=options.tokenizer, megabytes=megabytes, **rates)


@torch.no_grad()
def one_at_a_time(model: Any, tokenizer: Tokenizer, task: Task, limit: int, seq_len: int) -> None:
    """The usual way: an item's options as one padded batch, with the loss at every position."""
    for index in range(len(task.items))[:limit]:
        rows = [torch.tensor(option.tokens[-seq_len:]) for option in task.options(index, tokenizer)]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        logits = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none").sum().item()


def bench_core(config: Config, hardware: DeviceSettings, options: Options) -> Iterator[Row]:
    if not options.core:
        raise UserError("name the bundle: python bench.py core [CONFIG...] --core DIR --tokenizer NAME")
    tasks, tokenizer = read_tasks(options.core), get_tokenizer(options.tokenizer)
    config = replace(config, vocab_size=tokenizer.vocab_size)
    fast_path = FastPath(hardware, config, training=False)
    model = for_inference(GPT(config), fast_path.dtype).to(fast_path.device)
    baseline = qwen3(config, fast_path.device, False, config.seq_len).to(fast_path.dtype).eval()

    def seconds(task: Task, limit: int) -> tuple[float, float]:
        ours = once(partial(score_task, model, tokenizer, task, limit), fast_path.device)
        return ours, once(partial(one_at_a_time, baseline, tokenizer, task, limit, config.seq_len), fast_path.device)

    seconds(tasks[0], 1)
    times = {task.label: seconds(task, options.max_items) for task in tasks}
    times["all"] = sum(pair[0] for pair in times.values()), sum(pair[1] for pair in times.values())
    for label, (ours, theirs) in times.items():
        yield dict(task=label, seconds=ours, transformers_seconds=theirs, vs_transformers=theirs / ours)
