"""Train a model: as a standard decoder up to the switch, and with the free pause after it.

    python train.py                                                            # the CPU demo
    python train.py config/small_21m.py config/switch_75.py --seed=1           # later files, then flags, win
    torchrun --nproc_per_node=8 train.py config/paper_1b.py config/switch_42.py

The same command again resumes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanopause.configurator import PathName, fill, parse_flags, read_configs
from nanopause.data.dataset import Dataset
from nanopause.data.loader import epoch_count
from nanopause.devices.batches import Batch, micro_batch_sizes, training_batches
from nanopause.devices.device import free_memory
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.devices.ranks import averaging, join_shares, mean_over_ranks, rank, world_size
from nanopause.devices.step_weights import weights_fixed
from nanopause.errors import Diverged, check_keys, script
from nanopause.evaluation.loss import score_tokens
from nanopause.model import GPT, Config
from nanopause.runs import stopping
from nanopause.runs.flops import flops_per_token
from nanopause.runs.folder import Run, open_run
from nanopause.runs.inputs import model_and_data, settled_keys
from nanopause.runs.rehearsal import rehearse, under_ddp
from nanopause.runs.start import starting_point, switched
from nanopause.runs.state import TrainingState, reseed, restore_state, training_state


@dataclass(frozen=True)
class Settings(DeviceSettings):
    data: PathName = "data/stdlib"  # a folder from prepare.py, nanoGPT or llm.c
    out: PathName = "out/demo"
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
    save_every: int = 100  # 0: only where the cooldown begins, and at the last step
    save_at: list[int] = field(default_factory=list)  # steps that are saved and never pruned
    keep: int = 2  # of the newest checkpoints
    max_minutes: float | None = None  # save and exit after this long
    recompute: bool = False  # recompute activations in the backward pass: less memory, more time
    resume_from: PathName | None = None  # branch from this run or checkpoint, with its optimizer and data position
    init_from: PathName | None = None  # take this checkpoint's shape and weights only
    wandb: str | None = None  # a Weights & Biases project to log to

    def __post_init__(self) -> None:
        check_keys(
            self,
            positive="steps batch_tokens micro_batch eval_tokens keep",
            not_negative="lr adam_lr weight_decay warmup_steps eval_every save_every max_minutes",
            shares="cooldown pause_start",
        )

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
        for step in range(min(self.steps, other.steps)):
            if self.lr_scale(step) != other.lr_scale(step) or self.paused(step) != other.paused(step):
                return step
        return min(self.steps, other.steps)

    def is_due(self, every: int, steps_done: int) -> bool:
        return steps_done == self.steps or (every > 0 and steps_done % every == 0)

    def epochs(self, data: Dataset, seq_len: int) -> float:
        return epoch_count(data.train, seq_len, self.steps * self.batch_tokens)

    def phases(self, start: int = 0) -> list[range]:
        """The steps from `start` on: those before the switch, then those after it."""
        both = range(start, self.switch_step), range(max(start, self.switch_step), self.steps)
        return [steps for steps in both if steps]

    def flops(self, config: Config, start: int = 0) -> float:
        costs = (len(steps) * flops_per_token(config, self.paused(steps[0])) for steps in self.phases(start))
        return sum(costs) * self.batch_tokens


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


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised. Like matrices go through together, and the ranks share them out."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, dict(lr=lr, weight_decay=weight_decay, momentum=0.95))
        self.dtype = dtype
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["momentum"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self.update(params, group["lr"], group["momentum"], group["weight_decay"])

    def update(self, params: list[Any], lr: float, beta: float, weight_decay: float) -> None:
        grads, momenta = [p.grad for p in params], [self.state[p]["momentum"] for p in params]
        torch._foreach_lerp_(momenta, grads, 1 - beta)

        rows, cols = params[0].shape
        share = math.ceil(len(params) / world_size())  # the last ranks may have spare places
        mine = params[0].new_zeros(share, rows, cols, dtype=self.dtype)
        for place, i in zip(mine, range(rank() * share, len(params)), strict=False):
            place.copy_(grads[i].lerp(momenta[i], beta))
        updates = join_shares(orthogonalise(mine))[: len(params)].float().contiguous()

        torch._foreach_mul_(params, 1 - lr * weight_decay)
        torch._foreach_add_(params, list(updates), alpha=-lr * math.sqrt(max(1, rows / cols)))


def make_optimizers(model: GPT, settings: Settings) -> list[Optimizer]:
    """Any optimizers will do: each follows the schedule, and checkpoints hold whatever state it has."""
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2 and min(p.shape) > 1 and p.requires_grad]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [
        Muon(matrices, settings.lr, settings.weight_decay, model.dtype),
        torch.optim.AdamW(others, settings.adam_lr, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]


def take_step(
    model: nn.Module, optimizers: list[Optimizer], batches: list[Batch], lr_scale: float, seed: Any = 0
) -> tuple[float, float, bool]:
    """Returns the loss, the gradient's norm, and whether any rank has been asked to stop."""
    model.train()
    reseed(seed, rank())  # each rank has its own dropout
    losses = []
    with weights_fixed(model):  # so that they are cast once
        for batch in batches:
            with averaging(model, now=batch is batches[-1]):
                loss = model(batch.inputs, batch.targets, batch.span) * batch.share
                loss.backward()
            losses.append(loss.detach())
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    mean_loss, grad_norm, stop = mean_over_ranks(torch.stack(losses).sum(), norm, stopping.requested())
    if not math.isfinite(mean_loss + grad_norm):
        fix = "so the run stops with its checkpoints intact: lower lr or adam_lr, or raise precision"
        raise Diverged(f"the loss is {mean_loss} and the gradient's norm {grad_norm}, {fix}")

    reseed(seed)  # an optimizer that draws must draw alike on all ranks
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * lr_scale
        optimizer.step()
    model.zero_grad(set_to_none=False)  # the gradients stay where DDP put them
    return mean_loss, grad_norm, stop > 0


def train_phase(
    model: GPT, state: TrainingState, steps: range, settings: Settings, run: Run, micro_batch: int
) -> TrainingState:
    """The loop, for the steps on one side of the switch."""
    free_memory()
    optimizers = make_optimizers(model, settings)
    restore_state(model, optimizers, state)
    wrapped = under_ddp(model, run, micro_batch)
    all_batches = training_batches(run.data, model, steps, settings.batch_tokens, micro_batch, settings.seed)
    run.clock.start()

    for step, batches in zip(steps, all_batches, strict=True):
        lr_scale, done = settings.lr_scale(step), step + 1
        loss, grad_norm, stop = take_step(wrapped, optimizers, batches, lr_scale, (settings.seed, step))

        score = None
        if settings.is_due(settings.eval_every, done):
            with run.clock.stopped():
                score = score_tokens(model, run.data, settings.eval_tokens, micro_batch)
        run.log(done, model, score, loss=loss, lr=settings.lr * lr_scale, grad_norm=grad_norm)

        if stop or done in run.pinned or settings.is_due(settings.save_every, done):
            run.save(model, training_state(model, optimizers))
        if stop:
            break
    return training_state(model, optimizers)


def train(settings: Settings, config: Config, data: Dataset) -> bool:
    """Start or resume a run. Returns False if it was asked to stop."""
    stopping.set_deadline(settings.max_minutes)
    pinned = {*settings.save_at, settings.cooldown_step}
    with open_run(config, data, asdict(settings), asdict(Settings()), pinned, Path(__file__)) as run:
        model, state = starting_point(run, shared_steps, settings.paused(0))
        if run.is_finished():
            return True

        # A step of each phase, on a copy: what is going to run out of memory does so now, and compiling is done.
        fast_path, phases = FastPath(settings, config), settings.phases(run.step)
        pauses = [settings.paused(steps[0]) for steps in phases]
        optimizers_for = partial(make_optimizers, settings=settings)
        micro_batch, recompute = rehearse(model, pauses, fast_path, run, optimizers_for, take_step)

        with run.job(model, state, fast_path, settings.switch_step, micro_batch, recompute):
            for steps, pause in zip(phases, pauses, strict=True):
                model = fast_path.apply(switched(model, pause, settings.seed, fast_path.device), recompute)
                state = train_phase(model, state, steps, settings, run, micro_batch)
                if stopping.agreed():
                    run.save(model, state)
                    return False
        return True


def shared_steps(one: dict[str, Any], other: dict[str, Any]) -> int:
    return fill(Settings, one).shared_steps(fill(Settings, other))


def configure(values: dict[str, Any]) -> tuple[Settings, Config, Dataset]:
    """From the keys that the user set to a run's settings, model and data, with every quick check made."""
    settings = fill(Settings, values)
    config, data = model_and_data(values, settings.data, settings.out, settings.init_from, settings.resume_from)
    micro_batch_sizes(settings.batch_tokens, config.seq_len, settings.micro_batch)
    return replace(settings, **settled_keys(asdict(settings), config, shared_steps)), config, data


@script
def main() -> None:
    files, flags = parse_flags(__doc__, Config, Settings, DeviceSettings)
    train(*configure(read_configs(files, Config, Settings) | flags))


if __name__ == "__main__":
    main()
