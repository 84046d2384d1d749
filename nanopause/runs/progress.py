"""What a run shows: its plan, then a bar on a terminal or plain lines elsewhere, and Weights & Biases if asked."""

import sys
import textwrap
import time
from dataclasses import asdict, replace
from typing import Any

import torch
from tqdm import tqdm

from nanopause.devices.hardware import device_name, mfu
from nanopause.devices.ranks import rank, world_size
from nanopause.errors import require, say
from nanopause.model import GPT
from nanopause.runs.folder import Run


def announce(run: Run, model: GPT, device: torch.device) -> None:
    settings, config = run.settings, run.config
    keys = asdict(config) | asdict(settings)
    say(textwrap.fill("  ".join(f"{k}={v}".replace(" ", "") for k, v in keys.items() if k != "free_pause"), 118))
    tokens, switch = settings.steps * settings.batch_tokens, settings.switch_step
    epochs = settings.epochs(run.data, config.seq_len)
    flops, control = settings.flops(config), replace(settings, pause_start=1).flops(config)
    parameters = sum(p.numel() for p in model.parameters())
    say(f"{parameters:,} parameters on {world_size()} x {device_name(device)}; {tokens:,} tokens, {epochs:.2f} epochs")
    schedule = f"the pause starts at step {switch}" if switch < settings.steps else "the control, with no pause"
    say(f"{schedule}: {flops:.2e} FLOPs, {flops / control:.2f} times the control's")


class Progress:
    def __init__(self, run: Run, device: torch.device) -> None:
        settings = run.settings
        self.settings, self.device, self.totals, self.said = settings, device, dict(run.totals), -float("inf")
        self.flops_left = settings.flops(run.config, run.step)  # steps cost more after the switch
        shown = rank() == 0 and sys.stderr.isatty()
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(
            total=settings.steps, initial=run.step, disable=not shown, bar_format=layout, dynamic_ncols=True
        )
        self.wandb = None
        if settings.wandb and rank() == 0:
            keys = asdict(run.config) | asdict(settings)
            identity = dict(project=settings.wandb, name=run.out.name, id=run.record["id"], resume="allow")
            self.wandb = require("wandb", "wandb").init(dir=run.out, config=keys, allow_val_change=True, **identity)

    def update(self, entry: dict[str, Any]) -> None:
        seconds, flops = (entry[key] - self.totals[key] for key in ("seconds", "flops"))
        self.totals, self.flops_left = entry, max(0.0, self.flops_left - flops)
        share = mfu(flops / seconds / world_size(), self.device)
        line = (
            f"step {entry['step']}/{self.settings.steps}  loss {entry['loss']:.4f}"
            f"  {'pause' if entry['free_pause'] else 'standard'}  {self.settings.batch_tokens / seconds:,.0f} tokens/s"
            + (f"  MFU {share:.0%}" if share else "")
            + f"  {tqdm.format_interval(self.flops_left * seconds / flops)} left"
        )
        self.bar.set_description_str(line, refresh=False)
        self.bar.update()
        if self.bar.disable and ("val_loss" in entry or time.monotonic() - self.said > 10):
            self.said = time.monotonic()
            say(line)
        if "val_loss" in entry and rank() == 0:
            result = (
                f"step {entry['step']}  validation loss {entry['val_loss']:.4f}, {entry['val_bpb']:.4f} bits a byte"
            )
            tqdm.write(result, file=sys.stderr)
        if self.wandb:
            self.wandb.log(entry, step=entry["step"])

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()
