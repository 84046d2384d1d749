"""Train a model: as a standard decoder up to the switch, and with the free pause after it.

    python train.py                                                            # the CPU demo
    python train.py config/small_21m.py config/switch_75.py --seed=1           # later files, then flags, win
    torchrun --nproc_per_node=8 train.py config/paper_1b.py config/switch_42.py

The same command again resumes.
"""

import gc
import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nanopause.configurator import fill, parse_flags, read_configs
from nanopause.data.dataset import Dataset, open_dataset
from nanopause.data.loader import row_count, training_rows
from nanopause.devices.hardware import Hardware, Runtime, open_device, resolve_precision, synchronize
from nanopause.devices.ranks import gather, rank, world_size
from nanopause.errors import UserError, require, say, script
from nanopause.evaluation.loss import score_tokens
from nanopause.model import GPT, Config
from nanopause.runs.checkpoint import Tensors
from nanopause.runs.folder import Run, inherited_keys
from nanopause.runs.progress import Progress, announce
from nanopause.train_kernels import Batch, as_batch


@dataclass(frozen=True)
class Settings(Hardware):
    data: str = "data/stdlib"  # a folder from prepare.py, nanoGPT or llm.c
    out: str = "out/demo"
    steps: int = 200
    batch_tokens: int = 4096  # a step, over all ranks
    micro_batch: int = 16  # the most sequences on one device at once; gradients accumulate over the rest
    lr: float = 0.02  # Muon's, for the blocks' matrices
    adam_lr: float = 0.003  # AdamW's, for all else
    weight_decay: float = 0.01  # Muon's
    warmup_steps: int = 20
    cooldown: float = 0.25  # the last share of the steps, over which both rates fall to a tenth
    pause_start: float = 0.425  # the share of the steps before the switch: 0 is a full pause, 1 the control
    seed: int = 0
    eval_every: int = 100  # 0: at the last step only
    eval_tokens: int = 65_536
    save_every: int = 100  # 0: at the last step only
    save_at: list[int] = field(default_factory=list)  # steps that are saved and never pruned
    keep: int = 2  # of the newest checkpoints
    max_minutes: float | None = None  # save and exit after this long
    recompute: bool = False  # recompute activations in the backward pass: less memory, more time
    resume_from: str | None = None  # branch from this checkpoint, with its optimizer and data position
    init_from: str | None = None  # take this checkpoint's shape and weights only
    wandb: str | None = None  # a Weights & Biases project to log to

    def __post_init__(self) -> None:
        positive = ("steps", "batch_tokens", "micro_batch", "eval_tokens", "keep")
        not_negative = ("lr", "adam_lr", "weight_decay", "warmup_steps", "eval_every", "save_every", "max_minutes")
        problems = [f"{key} must be above 0" for key in positive if getattr(self, key) <= 0]
        problems += [f"{key} must not be negative" for key in not_negative if (getattr(self, key) or 0) < 0]
        problems += [f"{key} must be 0 to 1" for key in ("cooldown", "pause_start") if not 0 <= getattr(self, key) <= 1]
        if problems:
            raise UserError("; ".join(problems))

    @property
    def switch_step(self) -> int:
        return round(self.pause_start * self.steps)

    @property
    def cooldown_step(self) -> int:
        return self.steps - round(self.cooldown * self.steps)

    def paused(self, step: int) -> bool:
        return step >= self.switch_step

    def lr_scale(self, step: int) -> float:
        """Warm up, hold, then fall linearly to a tenth. Steps count from 0."""
        cooled = max(0, step + 1 - self.cooldown_step) / max(1, self.steps - self.cooldown_step)
        return min((step + 1) / max(1, self.warmup_steps), 1 - 0.9 * cooled)

    def shared_steps(self, other: "Settings") -> int:
        """How many steps two schedules take alike before they part."""
        steps = range(min(self.steps, other.steps))
        apart = (s for s in steps if (self.lr_scale(s), self.paused(s)) != (other.lr_scale(s), other.paused(s)))
        return next(apart, len(steps))

    def epochs(self, data: Dataset, seq_len: int) -> float:
        return self.steps * self.batch_tokens / (row_count(data.train, seq_len) * seq_len)

    def flops(self, config: Config, start: int = 0) -> float:
        """What the steps from `start` on cost."""
        control, pause = (replace(config, free_pause=on).flops_per_token() for on in (False, True))
        switch = max(start, self.switch_step)
        return ((switch - start) * control + (self.steps - switch) * pause) * self.batch_tokens


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1, with five Newton-Schulz steps."""
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. Like matrices go through together, and the ranks share them out."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, dict(lr=lr, weight_decay=weight_decay, momentum=0.95))
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params, lr, beta = group["params"], group["lr"], group["momentum"]
            grads, momenta = [p.grad for p in params], [self.state[p]["momentum"] for p in params]
            torch._foreach_lerp_(momenta, grads, 1 - beta)

            (rows, cols), share = params[0].shape, math.ceil(len(params) / world_size())
            updates = params[0].new_zeros(share, rows, cols, dtype=self.dtype)  # the last ranks may have spare places
            for update, i in zip(updates, range(rank() * share, len(params)), strict=False):
                update.copy_(grads[i].lerp(momenta[i], beta))
            updates = orthogonalise(updates).contiguous()
            if world_size() > 1:
                mine, updates = updates, updates.new_empty(world_size() * share, rows, cols)
                dist.all_gather(list(updates.split(share)), mine)

            torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
            torch._foreach_add_(params, list(updates[: len(params)]), alpha=-lr * math.sqrt(max(1, rows / cols)))


class Learner:
    """A model with its optimizers and its DDP wrapper. The switch builds all three anew around the same tensors."""

    def __init__(self, model: GPT, state: Tensors, settings: Settings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.build(model, state)

    def build(self, model: GPT, state: Tensors) -> None:
        settings, device = self.settings, self.runtime.device
        self.model = self.runtime.apply(model, settings.recompute)
        self.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if world_size() > 1 else None
        named = dict(model.named_parameters())
        matrices = {name: p for name, p in named.items() if name.startswith("blocks.") and p.squeeze().ndim == 2}
        others = [p for name, p in named.items() if name not in matrices]
        self.muon = Muon(matrices.values(), settings.lr, settings.weight_decay, self.runtime.dtype)
        self.adam = torch.optim.AdamW(others, settings.adam_lr, betas=(0.9, 0.95), weight_decay=0, fused=True)

        # Optimizer state is stored by the tensor's name. A tensor that is new, as at the switch, starts from zero.
        self.state: Tensors = {}
        for name, p in named.items():
            muon = name in matrices
            shapes = {"momentum": p.shape} if muon else {"exp_avg": p.shape, "exp_avg_sq": p.shape, "step": ()}
            for key, shape in shapes.items():
                saved = state.pop(f"{name}.{key}", None)
                tensor = p.new_zeros(shape) if saved is None else saved.to(device)
                (self.muon if muon else self.adam).state[p][key] = self.state[f"{name}.{key}"] = tensor

    def switch(self, free_pause: bool) -> None:
        self.ddp = None
        gc.collect()  # the old wrapper's hooks and buckets must go before the new one makes its own
        torch.manual_seed(self.settings.seed)
        self.build(self.model.switched(free_pause), self.state)

    def gradients(self, batches: list[Batch]) -> Tensor:
        """Accumulate the gradient of the mean loss. The ranks average it once, during the last backward pass."""
        self.model.train()
        losses = []
        for index, batch in enumerate(batches):
            with self.ddp.no_sync() if self.ddp and index < len(batches) - 1 else nullcontext():
                loss = (self.ddp or self.model)(*batch) / len(batches)
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def step(self, batches: list[Batch], lr_scale: float, stop: Callable[[], bool]) -> tuple[float, float, bool]:
        """One step. Returns the loss, the gradient's norm, and whether any rank wants to stop."""
        loss = self.gradients(batches)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        shared = torch.stack([loss, norm, torch.full_like(loss, stop())])
        if world_size() > 1:
            dist.all_reduce(shared)
        mean_loss, grad_norm, stops = (total / world_size() for total in shared.tolist())  # the step's only wait
        if not math.isfinite(mean_loss + grad_norm):
            raise UserError(
                f"the loss is {mean_loss} and the gradient's norm {grad_norm}, so the run stops with its checkpoints "
                "intact: lower lr or adam_lr, or raise precision"
            )
        for optimizer, lr in ((self.muon, self.settings.lr), (self.adam, self.settings.adam_lr)):
            for group in optimizer.param_groups:
                group["lr"] = lr * lr_scale
            optimizer.step()
        self.model.zero_grad()
        return mean_loss, grad_norm, stops > 0


def micro_batch_size(settings: Settings, seq_len: int) -> int:
    """The largest size up to `micro_batch` that divides a rank's share of the batch."""
    rows, spare = divmod(settings.batch_tokens, seq_len)
    if spare:
        raise UserError(f"batch_tokens must be a multiple of seq_len={seq_len}, such as {(rows + 1) * seq_len}")
    if rows % world_size():
        counts = ", ".join(str(n) for n in range(1, rows + 1) if rows % n == 0)
        raise UserError(f"{world_size()} ranks cannot share a batch of {rows} sequences: use one of {counts}")
    return max(n for n in range(1, min(rows, settings.micro_batch) + 1) if rows // world_size() % n == 0)


def batches_from(
    start: int, settings: Settings, seq_len: int, data: Dataset, device: torch.device
) -> Iterator[list[Batch]]:
    """This rank's micro-batches for each step. A thread reads one step ahead."""
    share, size = settings.batch_tokens // seq_len // world_size(), micro_batch_size(settings, seq_len)

    def read(step: int) -> list[Any]:
        first = (step * world_size() + rank()) * share
        return [torch.from_numpy(x).split(size) for x in training_rows(data, seq_len, settings.seed, first, share)]

    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(read, start)
        for step in range(start, settings.steps):
            rows, ahead = ahead.result(), reader.submit(read, step + 1)
            yield [as_batch(a, b, c, device) for a, b, c in zip(*rows, strict=True)]


@contextmanager
def stop_requests(deadline: float) -> Iterator[Callable[[], bool]]:
    """SIGTERM, Ctrl-C and the deadline ask the loop to save on a step boundary. A second Ctrl-C stops it at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: bool(received) or time.monotonic() > deadline
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_steps(run: Run, learner: Learner, deadline: float) -> bool:
    """The training loop. Returns False if it was asked to stop."""
    settings, data, seq_len, device = run.settings, run.data, run.config.seq_len, learner.runtime.device
    micro_batch = micro_batch_size(settings, seq_len)

    def enter_phase(free_pause: bool, batches: list[Batch]) -> None:
        """Switch if need be, and run a step that changes nothing, so that compiling is done off the clock."""
        if learner.model.config.free_pause != free_pause:
            learner.switch(free_pause)
        learner.gradients(batches[:2])
        learner.model.zero_grad()
        score_tokens(learner.model, data, micro_batch * seq_len * world_size(), micro_batch)

    first = next(batches_from(run.step, settings, seq_len, data, device))
    if run.step < settings.switch_step < settings.steps:
        enter_phase(True, first)  # if the pause is going to run out of memory, let that be now
    enter_phase(settings.paused(run.step), first)
    run.begin(device)

    with stop_requests(deadline) as wants_to_stop, closing(Progress(run, device)) as progress:
        clock = time.perf_counter()
        for step, batches in enumerate(batches_from(run.step, settings, seq_len, data, device), run.step):
            if settings.paused(step) and not learner.model.config.free_pause:
                enter_phase(True, batches)
                clock = time.perf_counter()

            scale = settings.lr_scale(step)
            loss, grad_norm, stop = learner.step(batches, scale, wants_to_stop)

            done, last = step + 1, step + 1 == settings.steps
            evaluate = last or (settings.eval_every and done % settings.eval_every == 0)
            save = last or stop or done in settings.save_at or (settings.save_every and done % settings.save_every == 0)
            if evaluate or save:
                synchronize(device)
            started, clock = clock, time.perf_counter()
            run.totals["seconds"] += clock - started
            run.totals["flops"] += learner.model.config.flops_per_token() * settings.batch_tokens

            entry = dict(step=done, tokens=done * settings.batch_tokens, loss=loss, lr=settings.lr * scale)
            entry |= dict(grad_norm=grad_norm, free_pause=settings.paused(step), **run.totals)
            if evaluate:
                score = score_tokens(learner.model, data, settings.eval_tokens, micro_batch)
                entry |= dict(val_loss=score.loss, val_bpb=score.bpb)
            run.log(entry)
            progress.update(entry)
            if save:
                run.save(done, learner.model, learner.state)
            if evaluate or save:
                clock = time.perf_counter()  # `seconds` counts training only
            if stop:
                break
        say(f"finished: {run.out}" if last else f"stopped and saved at step {done}: the same command resumes")
        return not any(gather(wants_to_stop()))


def configure(values: dict[str, Any]) -> tuple[Settings, Config, Dataset]:
    """From the keys that the user set to a run's settings, model and data, with every quick check made."""
    if values.get("free_pause") is not None:
        raise UserError("the trainer sets free_pause: use --pause_start=0 for a full pause, or 1 for none")
    settings = fill(Settings, values)
    inherited = inherited_keys(settings)
    config = fill(Config, inherited | values | {"free_pause": False})
    micro_batch_size(settings, config.seq_len)
    if settings.wandb:
        require("wandb", "wandb")
    data = open_dataset(settings.data)
    config = replace(config, vocab_size=inherited.get("vocab_size", data.tokenizer.vocab_size))
    if not row_count(data.train, config.seq_len) or len(data.val) < 2:
        sizes = f"{len(data.train)} training and {len(data.val)} validation tokens"
        raise UserError(f"{settings.data} has only {sizes}: add text, or lower seq_len={config.seq_len}")
    precision = resolve_precision(settings.precision, open_device(settings.device))
    return replace(settings, precision=precision), config, data


def train(settings: Settings, config: Config, data: Dataset) -> bool:
    """Start or resume a run. Returns False if it was asked to stop."""
    deadline = time.monotonic() + 60 * settings.max_minutes if settings.max_minutes else math.inf
    with Run(settings, config, data).open() as run:
        runtime = Runtime(settings, config)
        model, state = run.start()
        if run.step == settings.steps:
            say(f"{run.out} has finished its {run.step} steps")
            return True
        announce(run, model, runtime.device)
        try:
            return run_steps(run, Learner(model, state, settings, runtime), deadline)
        except RuntimeError as error:
            if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
                raise
            fix = f"lower --micro_batch from {micro_batch_size(settings, config.seq_len)}, or pass --recompute=True"
            raise UserError(f"out of memory: {fix}") from None


@script
def main() -> None:
    files, flags = parse_flags(__doc__, Config, Settings, Hardware)
    train(*configure(read_configs(files, Config, Settings) | flags))


if __name__ == "__main__":
    main()
