"""Checks and speed, beside the peers. Weights and tokens are random.

    python bench.py accept                                   # every fast path, checked and timed: before a long job
    python bench.py fork config/shared_ffn.py                # is my edit sound?
    python bench.py check config/paper_1b.py                 # each kernel against its reference
    python bench.py train config/paper_1b.py --profile
    python bench.py decode config/shape_135m.py --batches 1,8 --contexts 256
    python bench.py prepare [SOURCE...] --tokenizer gpt2
    python bench.py core config/shape_135m.py --core data/core --tokenizer HuggingFaceTB/SmolLM2-135M

It takes train.py's configs and flags. The exit status is 1 if a check failed.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nanopause.benchmarks.accept import bench_accept
from nanopause.benchmarks.checks import bench_check
from nanopause.benchmarks.decoding import bench_decode
from nanopause.benchmarks.fork import bench_fork, small_keys
from nanopause.benchmarks.measure import Options, Row
from nanopause.benchmarks.text import bench_core, bench_prepare
from nanopause.benchmarks.training import Trainer, bench_train
from nanopause.configurator import checked, declared, fill, parse_flags, read_configs
from nanopause.devices.device import environment, open_device
from nanopause.devices.fast_path import DeviceSettings
from nanopause.devices.ranks import rank, world_size
from nanopause.errors import UserError, say, script
from nanopause.evaluation.tables import markdown
from nanopause.model import Config
from nanopause.train import Settings, configure, make_optimizers, take_step, train

COMMANDS = ("accept", "fork", "check", "train", "decode", "prepare", "core")


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"
    return "" if value is None else str(value)


def line(row: Row) -> str:
    named = (
        value if isinstance(value, str) else f"{key} {cell(value)}" for key, value in row.items() if value is not None
    )
    return "  ".join(named)


def table(rows: list[Row]) -> str:
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row if row[key] is not None)
    return markdown({key: [cell(row.get(key)) for row in rows] for key in keys})


def rows_of(command: str, names: list[str], flags: dict[str, Any], options: Options) -> Iterator[Row]:
    if command == "prepare":
        return bench_prepare([name for name in names if not name.endswith(".py")], options)
    from_files = read_configs(names, Config, Settings)
    if command == "fork":
        keys = small_keys(from_files, flags)
        return bench_fork(fill(Config, keys), keys, lambda values: train(*configure(values)))

    config, settings = fill(Config, from_files | flags), fill(Settings, from_files | flags)
    device = open_device(settings.device)
    say(json.dumps(environment(device)))
    if command == "accept":
        if names or flags.keys() - {"device", "json", "out"}:
            raise UserError("bench.py accept has its own shapes, and takes only --device, --json and --out")
        return bench_accept(device, Path(flags.get("out", "out/accept")))
    if command == "train":
        optimizers_for = partial(make_optimizers, settings=settings)
        trainer = Trainer(optimizers_for, take_step, settings.batch_tokens, settings.micro_batch, settings.recompute)
        return bench_train(config, settings, trainer, options)
    if command == "check":
        return bench_check(config, settings)
    return (bench_decode if command == "decode" else bench_core)(config, settings, options)


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options, Config, Settings, DeviceSettings)
    command = names.pop(0) if names else ""
    if command not in COMMANDS or (world_size() > 1 and command != "train"):
        raise UserError(f"run python bench.py {'|'.join(COMMANDS)} [CONFIG...]; only train runs under torchrun")
    options = fill(Options, {"precisions": [flags["precision"]] if "precision" in flags else []} | flags)
    for precision in options.precisions:
        checked("precision", precision, declared([DeviceSettings]))

    rows, as_table = [], not options.json and command not in ("accept", "fork")
    for row in rows_of(command, names, flags, options):
        rows.append(row)
        if as_table:
            say(line(row))
        elif rank() == 0:
            print(json.dumps(row) if options.json else line(row), flush=True)
    if not rows:
        raise UserError(f"no form is called {' or '.join(options.forms)}: leave --forms out to see their names")
    if as_table and rank() == 0:
        print(table(rows))
    if any(row.get("result", "").startswith("FAILED") for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
