"""Evaluate a trained model, on one device or under torchrun.

python eval.py out/demo                                  # loss and bits per byte on its own validation tokens
python eval.py out/demo --data data/other --eval_tokens 1e6
python eval.py out/demo --text book.txt
python eval.py out/pause --against out/control           # where the gain comes from; --html FILE shows it
python eval.py out/demo --core data/core --download      # DCLM CORE
python eval.py out/demo --lm_eval arc_easy,piqa
python eval.py out/demo --embedding                      # what predict_embedding has learnt
"""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanopause.configurator import PathName, fill, parse_flags
from nanopause.data.dataset import Dataset, open_dataset
from nanopause.data.text import text_dataset
from nanopause.decode.generation import load
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.devices.ranks import on_first_rank, rank
from nanopause.errors import UserError, require, say, script
from nanopause.evaluation import core, embedding, gain, lens, page
from nanopause.evaluation.loss import score_tokens
from nanopause.files import write_text
from nanopause.model import GPT
from nanopause.runs.checkpoint import Checkpoint, open_checkpoint

Results = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Options:
    data: PathName | None = None  # score this data set's validation part; the default is the run's own
    text: Path | None = None  # score a text file of any length, as one document
    against: Path | None = None  # a control: the gain over it, on --text or --data, and which tokens it is on
    html: Path | None = None  # with --against: write the text coloured by gain, and each layer's streams, here
    core: Path | None = None  # the folder of a CORE bundle
    lm_eval: str | None = None  # lm-eval's tasks, with commas between
    embedding: bool = False
    eval_tokens: int | None = None  # None: as many as the run used on its own data, otherwise all
    micro_batch: int | None = None  # rows at once; None: 8,192 tokens' worth
    encoding: str = "utf-8"  # of --text
    download: bool = False  # fetch nanochat's bundle into --core
    include_path: PathName | None = None  # a folder of your own lm-eval task files
    max_items: int | None = None  # of each task
    plot: Path | None = None  # for --embedding; None: embedding.png in the folder given
    json: bool = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.data, self.text, self.core, self.lm_eval, self.embedding))) > 1:
            raise UserError("choose one of --data, --text, --core, --lm_eval and --embedding")
        if self.against and (self.core or self.lm_eval or self.embedding):
            raise UserError("--against compares losses: use it alone, or with --text or --data")
        if self.html and not self.against:
            raise UserError("--html shows the gain over a control: add --against CONTROL")
        if any(count is not None and count < 1 for count in (self.eval_tokens, self.micro_batch, self.max_items)):
            raise UserError("eval_tokens, micro_batch and max_items must be above 0")


def scorer(checkpoint: Checkpoint, hardware: DeviceSettings) -> GPT:
    return FastPath(hardware, checkpoint.config, training=False).apply(checkpoint.model())


def gain_on(
    data: Dataset, limit: int, rows: int, checkpoint: Checkpoint, options: Options, hardware: DeviceSettings
) -> dict[str, Any]:
    assert options.against
    control = open_checkpoint(options.against)
    gain.check_comparable(checkpoint, control)
    models = [scorer(checkpoint, hardware), scorer(control, hardware)]
    scored = gain.score_both(models[0], models[1], data, limit, rows)
    result = gain.summary(scored, *gain.token_rates(checkpoint, scored))
    if options.html and rank() == 0:
        layers = [lens.by_layer(model, data, limit) for model in models]
        names = [str(checkpoint.path), str(control.path), str(options.text or options.data or "its validation text")]
        options.html.parent.mkdir(parents=True, exist_ok=True)
        write_text(options.html, page.render(names, result, scored, data.tokenizer, *layers))
        say(f"the page is {options.html}")
    return result


def loss_on(
    data: Dataset, limit: int | None, checkpoint: Checkpoint, options: Options, hardware: DeviceSettings
) -> Results:
    if len(data.val) < 2:
        raise UserError(f"there is no text to score in {options.text or options.data}")
    limit, rows = limit or len(data.val), options.micro_batch or max(1, 8192 // checkpoint.config.seq_len)
    if options.against:
        result = gain_on(data, limit, rows, checkpoint, options, hardware)
    else:
        score = score_tokens(scorer(checkpoint, hardware), data, limit, rows, bar=True)
        result = dict(loss=score.loss, bpb=score.bpb, tokens=score.tokens)
    if data.caveat:
        say(data.caveat)
        if options.json:
            result["caveat"] = data.caveat
    yield result


def on_data(checkpoint: Checkpoint, options: Options, hardware: DeviceSettings) -> Results:
    trained = checkpoint.facts["train"]
    if not (folder := options.data or trained.get("data")):
        raise UserError(f"{checkpoint.path} has no data of its own: pass --data or --text")
    data = open_dataset(folder).as_trained(checkpoint.tokenizer(), checkpoint.facts.get("data_fingerprint"))
    checkpoint.check_tokenizer(data.tokenizer, folder)
    own = data.fingerprint == checkpoint.facts.get("data_fingerprint")
    if not own and not options.data:
        raise UserError(f"{folder} has changed since this run trained on it: pass --data={folder} to score it anyway")
    return loss_on(
        data, options.eval_tokens or (trained["eval_tokens"] if own else None), checkpoint, options, hardware
    )


def on_text(checkpoint: Checkpoint, options: Options, hardware: DeviceSettings) -> Results:
    assert options.text
    with text_dataset(options.text, checkpoint.tokenizer(), options.encoding) as data:
        yield from loss_on(data, options.eval_tokens, checkpoint, options, hardware)


def on_core(checkpoint: Checkpoint, options: Options, hardware: DeviceSettings) -> Results:
    folder = options.core
    assert folder
    model, tokenizer = load(checkpoint.path, hardware.device, hardware.precision)
    if options.download:
        on_first_rank(lambda: core.download_bundle(folder))
    scores = []
    for task in core.read_tasks(folder):
        scores.append(core.score_task(model, tokenizer, task, options.max_items))
        yield scores[-1]
    yield core.pooled(scores, whole=options.max_items is None)


def on_harness(checkpoint: Checkpoint, options: Options, hardware: DeviceSettings) -> Results:
    assert options.lm_eval
    require("lm_eval", "lm_eval")
    from nanopause.evaluation.harness import run_tasks

    model, tokenizer = load(checkpoint.path, hardware.device, hardware.precision)
    with redirect_stdout(sys.stderr):
        results = run_tasks(model, tokenizer, options.lm_eval.split(","), options.include_path, options.max_items)
    yield from results


def on_embedding(checkpoint: Checkpoint, options: Options, hardware: DeviceSettings) -> Results:
    assert options.plot
    if not checkpoint.config.free_pause:
        raise UserError(f"{checkpoint.path} has no predict_embedding: give a checkpoint from after the switch")
    model = checkpoint.model()
    yield embedding.describe(model, checkpoint.tokenizer())
    embedding.plot(model, options.plot)
    say(f"its sorted coordinates are drawn in {options.plot}")


def one_line(result: dict[str, Any]) -> str:
    cells = (f"{key} {value:.4f}" if isinstance(value, float) else f"{key} {value}" for key, value in result.items())
    return "  ".join(cells)


@script
def main() -> None:
    runs, flags = parse_flags(__doc__, Options, DeviceSettings)
    if len(runs) != 1:
        raise UserError("give one run: python eval.py RUN [--data DIR | --text FILE | --core DIR | --lm_eval TASKS]")
    options, hardware, checkpoint = fill(Options, flags), fill(DeviceSettings, flags), open_checkpoint(runs[0])
    options = replace(options, plot=options.plot or Path(runs[0], "embedding.png"))
    measures = {"text": on_text, "core": on_core, "lm_eval": on_harness, "embedding": on_embedding}
    measure = next((measures[key] for key in measures if getattr(options, key)), on_data)
    show = json.dumps if options.json else gain.as_text if options.against else one_line
    for result in measure(checkpoint, options, hardware):
        if rank() == 0:
            print(show(result), flush=True)


if __name__ == "__main__":
    main()
