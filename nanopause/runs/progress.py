"""What a run shows: its plan, then a bar on a terminal or plain lines elsewhere, and Weights & Biases if asked."""

import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nanopause.data.dataset import Dataset
from nanopause.data.loader import epoch_count
from nanopause.devices.device import device_name, mfu
from nanopause.devices.ranks import rank, world_size
from nanopause.errors import first_line, require, say
from nanopause.model import GPT
from nanopause.runs.log import Entry


def announce(
    keys: dict[str, Any],
    model: GPT,
    data: Dataset,
    switch_step: int,
    flops: float,
    control_flops: float,
    device: torch.device,
) -> None:
    say(textwrap.fill("  ".join(f"{k}={v}".replace(" ", "") for k, v in keys.items() if k != "free_pause"), 118))
    tokens, parameters = keys["steps"] * keys["batch_tokens"], sum(p.numel() for p in model.parameters())
    epochs = epoch_count(data.train, keys["seq_len"], tokens)
    say(f"{parameters:,} parameters on {world_size()} x {device_name(device)}; {tokens:,} tokens, {epochs:.2f} epochs")
    schedule = (
        f"the pause starts at step {switch_step}" if switch_step < keys["steps"] else "the control, with no pause"
    )
    say(f"{schedule}: {flops:.2e} FLOPs, {flops / control_flops:.2f} times the control's")
    if data.caveat:
        say(data.caveat)


class Progress:
    def __init__(
        self,
        keys: dict[str, Any],
        run_id: str,
        step: int,
        totals: dict[str, float],
        costs: list[float],
        device: torch.device,
    ) -> None:
        self.steps, self.batch_tokens, self.device = keys["steps"], keys["batch_tokens"], device
        self.totals, self.said = dict(totals), -float("inf")
        self.flops_left = sum(costs[step:])  # steps cost more after the switch
        shown = rank() == 0 and sys.stderr.isatty()
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=self.steps, initial=step, disable=not shown, bar_format=layout, dynamic_ncols=True)
        self.wandb = None
        if keys["wandb"] and rank() == 0:
            identity = dict(project=keys["wandb"], name=Path(keys["out"]).name, id=run_id, resume="allow")
            self.wandb = require("wandb", "wandb").init(dir=keys["out"], config=keys, allow_val_change=True, **identity)

    def update(self, entry: Entry) -> None:
        seconds, flops = (entry[key] - self.totals[key] for key in ("seconds", "flops"))
        self.totals, self.flops_left = entry, max(0.0, self.flops_left - flops)
        share = mfu(flops / seconds / world_size(), self.device)
        line = (
            f"step {entry['step']}/{self.steps}  loss {entry['loss']:.4f}"
            f"  {'pause' if entry['free_pause'] else 'standard'}  {self.batch_tokens / seconds:,.0f} tokens/s"
            + (f"  MFU {share:.0%}" if share else "")
            + f"  {tqdm.format_interval(self.flops_left * seconds / flops)} left"
        )
        self.bar.set_description_str(line, refresh=False)
        self.bar.update()
        if self.bar.disable and ("val_loss" in entry or time.monotonic() - self.said > 10):
            self.said = time.monotonic()
            say(line)
        if "val_loss" in entry and rank() == 0:
            result = f"validation loss {entry['val_loss']:.4f}, {entry['val_bpb']:.4f} bits a byte"
            tqdm.write(f"step {entry['step']}  {result}", file=sys.stderr)
        if self.wandb:
            with self.despite_wandb():
                self.wandb.log(entry, step=entry["step"])

    @contextmanager
    def despite_wandb(self) -> Iterator[None]:
        """Its service is a process of its own, which a signal to the whole job kills before we have saved."""
        try:
            yield
        except Exception as error:
            self.wandb = None
            say(f"going on without Weights & Biases, which failed ({first_line(error)})")

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            with self.despite_wandb():
                self.wandb.finish()
