"""Is my edit sound? The properties that a fork must keep, checked on the CPU at a small shape."""

import copy
import io
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanopause.benchmarks.measure import Row
from nanopause.decode.cache import Cache
from nanopause.decode.generation import cache_error
from nanopause.decode.twins import why_no_twin
from nanopause.devices.batches import documents
from nanopause.devices.fast_path import DeviceSettings, FastPath, compile_loss
from nanopause.devices.kernel_checks import relative_error
from nanopause.errors import first_line
from nanopause.model import GPT, Attention, Config
from nanopause.runs.checkpoint import open_checkpoint
from nanopause.runs.flops import CountedProducts
from nanopause.runs.log import read_log
from nanopause.train_kernels import Span

CPU = torch.device("cpu")
SMALL = dict(n_layer=4, d_model=64, n_head=4, n_kv_head=2, d_ffn=96, vocab_size=257, seq_len=32, context=32, window=7)
Train = Callable[[dict[str, Any]], object]  # runs train.py with these keys


class Broken(Exception):
    """A property does not hold."""


def small_keys(from_files: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The config files' variants at a small size. Flags are taken as they are."""
    keys = from_files | SMALL | dict(full_every=2) | flags
    if "pause_window" not in flags:
        keys["pause_window"] = min(keys.get("pause_window", 0), 3)
    if keys.get("state_layers") and "state_layers" not in flags:
        keys["state_layers"] = keys["n_layer"] // 2
    return keys


def shaken(config: Config, free_pause: bool) -> GPT:
    """No gain is 1 and no gate is 0, which would hide a fault."""
    torch.manual_seed(0)
    model = GPT(replace(config, free_pause=free_pause))
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.1 * torch.randn_like(p))
    return model


def sample_batch(config: Config) -> tuple[Tensor, Span]:
    """Two rows, each with a second document from its middle on."""
    tokens = torch.randint(config.vocab_size, (2, config.seq_len), generator=torch.Generator().manual_seed(0))
    opens = (torch.arange(config.seq_len) == config.seq_len // 2).expand(2, -1)
    return tokens, documents(opens, CPU)


def check_unseen(model: GPT, changed: Any, watched: Any, what: str) -> None:
    """Other tokens at the index `changed` must leave the logits at `watched` alone, in training and in evaluation."""
    tokens, span = sample_batch(model.config)
    other = tokens.clone()
    other[changed] = (other[changed] + 1) % model.config.vocab_size
    for training in (False, True):
        logits = []
        for inputs in (tokens, other):
            torch.manual_seed(0)  # the same dropout
            logits.append(copy.deepcopy(model).train(training)(inputs, span=span)[watched])
        if (error := relative_error(*logits)) > 1e-6:
            raise Broken(f"{what} moves the logits by {error:.1e}" + (" in training" if training else ""))


def no_future(model: GPT) -> None:
    for start in (1, model.config.seq_len // 4, model.config.seq_len - 1):
        check_unseen(model, np.s_[:, start:], np.s_[:, :start], "a later token")


def no_other_document(model: GPT) -> None:
    middle = model.config.seq_len // 2
    check_unseen(model, np.s_[:, :middle], np.s_[:, middle:], "an earlier document")
    check_unseen(model, np.s_[0], np.s_[1], "another row")


@torch.no_grad()
def state_ignores_prediction(model: GPT) -> str | None:
    if not model.config.free_pause:
        return None
    if model.config.shared_ffn:
        return "skipped: shared_ffn mixes the streams by design"
    other, caches = copy.deepcopy(model), []
    other.predict_embedding.add_(torch.randn_like(other.predict_embedding))
    for version in (model, other):
        caches.append(Cache(version, 2))
        version.eval()(sample_batch(model.config)[0], cache=caches[-1])
    for index, (one, two) in enumerate(zip(caches[0].layers, caches[1].layers, strict=True)):
        if max(relative_error(one[0].k, two[0].k), relative_error(one[0].v, two[0].v)) > 1e-6:
            raise Broken(f"the prediction changes the keys or values of layer {index}")
    return None


def cache_is_right(model: GPT) -> None:
    if (error := cache_error(model, model.config.seq_len)) > 1e-4:
        raise Broken(f"the logits differ by {error:.1e}: positions may meet only in `attend`, and only by distance")


def every_gradient(model: GPT) -> None:
    tokens, span = sample_batch(model.config)
    model.train()(tokens, tokens.flip(1), span).backward()
    trained = [(name, p.grad) for name, p in model.named_parameters() if p.requires_grad]
    if without := [name for name, grad in trained if grad is None or not grad.any() or not grad.isfinite().all()]:
        raise Broken(f"{without[0]} has none" + (f", nor have {len(without) - 1} more" if without[1:] else ""))


def no_graph_break(model: GPT) -> None:
    tokens, span = sample_batch(model.config)
    torch._dynamo.config.recompile_limit = 256
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True, dynamic=False)
    compile_loss(model, backend="eager", fullgraph=True)
    model.train()(tokens, tokens, span)


def exact_resume(keys: dict[str, Any], train: Train) -> None:
    """Four steps through the switch, straight and with a stop after each."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        folder, seq_len = Path(scratch), keys["seq_len"]
        for split in ("train", "val"):
            np.random.default_rng(0).integers(8, size=16 * seq_len).astype("<u2").tofile(folder / f"{split}.bin")
        (folder / "meta.pkl").write_bytes(pickle.dumps(dict(itos=dict(enumerate("abcdefgh")))))
        keys = keys | dict(data=scratch, device="cpu", precision="fp32", attention="sdpa", compile=False, wandb=None)
        keys |= dict(steps=4, pause_start=0.5, warmup_steps=1, batch_tokens=2 * seq_len, eval_tokens=seq_len)
        keys |= dict(init_from=None, resume_from=None, max_minutes=None)
        train(keys | dict(out=str(folder / "straight")))
        for _ in range(4):
            train(keys | dict(out=str(folder / "resumed"), max_minutes=1e-9))

        runs = folder / "straight", folder / "resumed"
        for straight, resumed in zip(*map(read_log, runs), strict=True):
            if straight["loss"] != resumed["loss"]:
                raise Broken(f"the loss differs at step {straight['step']}: keep state in buffers or the optimizer")
        straight, resumed = (open_checkpoint(run).weights() for run in runs)
        for name in straight:
            if not torch.equal(straight[name], resumed[name]):
                raise Broken(f"{name} differs at the end: keep state in buffers or the optimizer")


def fast_paths(model: GPT) -> str:
    """Runs a step in bf16, and counts the work that goes through the leaves."""
    twins, (tokens, span) = why_no_twin(model), sample_batch(model.config)
    with redirect_stderr(io.StringIO()):
        FastPath(DeviceSettings("cpu", "bf16", "sdpa", False), model.config).apply(model)
    model(tokens, tokens, span).backward()

    products, through = CountedProducts(), dict(attend=[], matmul=[])  # type: ignore[var-annotated]

    def counted(name: str, leaf: Callable[..., Tensor], *arguments: Any) -> Tensor:
        before, result = products.flops, leaf(*arguments)
        through[name].append(products.flops - before)
        return result

    for module in model.modules():
        for name in through.keys() & vars(module).keys():
            setattr(module, name, partial(counted, name, getattr(module, name)))
    with products, torch.no_grad():
        model(tokens, span=span)
    layers = sum(isinstance(module, Attention) for module in model.modules())
    share = sum(through["matmul"]) / (products.flops - sum(through["attend"]))
    flash = f"FlashAttention in {min(len(through['attend']), layers)} of {model.config.n_layer} layers"
    fused = f"not the fused decode block or vLLM, as {twins}" if twins else "the fused decode block and vLLM"
    return f"ok: bf16; {flash}; fp8 and packed weights in {share:.0%} of the products; {fused}"


def on_both_sides(check: Callable[[GPT], str | None], config: Config) -> str | None:
    return [check(shaken(config, free_pause)) for free_pause in (False, True)][-1]


def bench_fork(config: Config, keys: dict[str, Any], train: Train) -> Iterator[Row]:
    checks: dict[str, Callable[[], str | None]] = {
        "no position sees the future": partial(on_both_sides, no_future, config),
        "no position sees another document": partial(on_both_sides, no_other_document, config),
        "the state does not depend on the prediction": partial(on_both_sides, state_ignores_prediction, config),
        "cached decoding equals the full forward": partial(on_both_sides, cache_is_right, config),
        "every parameter gets a gradient": partial(on_both_sides, every_gradient, config),
        "it compiles without a graph break": partial(on_both_sides, no_graph_break, config),
        "a resume is exact": partial(exact_resume, keys, train),
        "fast paths": partial(on_both_sides, fast_paths, config),
    }
    torch.set_num_threads(1)  # more only get in each other's way at this size
    for name, check in checks.items():
        try:
            result = check() or "ok"
        except Exception as error:  # an edit can fail in any way, and the other checks still have their say
            result = "FAILED: " + ("" if isinstance(error, Broken) else f"{type(error).__name__}: ") + first_line(error)
        yield dict(property=name, result=result)
