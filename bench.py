"""Speed beside baselines, and a check of each kernel on this device. Weights and tokens are random.

    python bench.py check config/paper_1b.py                 # run this before a long job
    python bench.py train config/paper_1b.py --profile
    python bench.py decode config/paper_1b.py --batches 1,32 --contexts 1024
    python bench.py prepare [SOURCE...] --tokenizer gpt2
    python bench.py core config/shape_135m.py --core data/core --tokenizer HuggingFaceTB/SmolLM2-135M

It takes train.py's configs and flags.
"""

import json
import sys
from functools import partial
from typing import Any

from nanopause.benchmarks.checks import bench_check
from nanopause.benchmarks.decoding import bench_decode
from nanopause.benchmarks.measure import Options, Row
from nanopause.benchmarks.text import bench_core, bench_prepare
from nanopause.benchmarks.training import Trainer, bench_train
from nanopause.configurator import checked, declared, fill, parse_flags, read_configs
from nanopause.devices.device import environment, open_device
from nanopause.devices.hardware import Hardware
from nanopause.devices.ranks import world_size
from nanopause.errors import UserError, require, say, script
from nanopause.evaluation.tables import markdown
from nanopause.model import Config
from nanopause.train import Settings, make_optimizers, take_step


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"
    return "" if value is None else str(value)


def table(rows: list[Row]) -> str:
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row if row[key] is not None)
    return markdown({key: [cell(row.get(key)) for row in rows] for key in keys})


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options, Config, Settings, Hardware)
    command = names.pop(0) if names else ""
    if command not in ("check", "train", "decode", "prepare", "core") or world_size() > 1:
        raise UserError("run python bench.py check|train|decode|prepare|core [CONFIG...], without torchrun")
    configs = [name for name in names if name.endswith(".py") or command != "prepare"]
    values = read_configs(configs, Config, Settings) | flags
    if "precision" in flags:
        values.setdefault("precisions", [flags["precision"]])
    config, settings, options = fill(Config, values), fill(Settings, values), fill(Options, values)
    for precision in options.precisions:
        checked("precision", precision, declared([Hardware]))
    optimizers_for = partial(make_optimizers, settings=settings)
    trainer = Trainer(optimizers_for, take_step, settings.batch_tokens, settings.micro_batch, settings.recompute)
    if options.baselines and command in ("train", "decode", "core"):
        require("transformers", "bench")
    say(json.dumps(environment(open_device(settings.device))))

    rows = []
    for row in {
        "check": bench_check(config, settings),
        "train": bench_train(config, settings, trainer, options),
        "decode": bench_decode(config, settings, options),
        "prepare": bench_prepare([name for name in names if name not in configs], options),
        "core": bench_core(config, settings, options),
    }[command]:
        rows.append(row)
        if options.json:
            print(json.dumps(row), flush=True)
        elif command in ("train", "decode"):
            say("timed " + ", ".join(map(cell, list(row.values())[:3])))
    if not options.json:
        print(table(rows))
    if any("FAILED" in row.get("result", "") for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
