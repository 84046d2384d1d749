"""DCLM CORE, from a folder in the layout of nanochat's evaluation bundle, with that project's prompts and shots."""

import csv
import json
import math
import random
import shutil
import tempfile
import urllib.request
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanopause.data.readers import read_text
from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import UserError, first_line, require
from nanopause.evaluation.options import Option, Result, score_options, shared_length
from nanopause.model import GPT

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
CORE_TASKS = 22


@dataclass(frozen=True)
class Task:
    label: str
    kind: str  # multiple_choice, schema or language_modeling
    shots: int
    delimiter: str
    baseline: float  # the accuracy of guessing
    items: list[dict[str, Any]]

    def texts(self, item: dict[str, Any]) -> list[str]:
        """The item written out with each of its options."""
        if self.kind == "multiple_choice":
            return [item["query"] + self.delimiter + choice for choice in item["choices"]]
        contexts = item["context_options"] if self.kind == "schema" else [item["context"].strip()]
        return [context + self.delimiter + item["continuation"] for context in contexts]

    def options(self, index: int, tokenizer: Tokenizer) -> list[Option]:
        others = random.Random(1234 + index).sample(range(len(self.items) - 1), self.shots)
        examples = (self.items[other + (other >= index)] for other in others)
        shots = "".join(self.texts(example)[example.get("gold", 0)] + "\n\n" for example in examples)
        item = self.items[index]
        rows = [[tokenizer.eot, *tokenizer.encode(shots + text)] for text in self.texts(item)]
        if self.kind == "schema":
            suffix = shared_length([row[:0:-1] for row in rows])
            return [Option(row, suffix) for row in rows]
        given = rows
        if self.kind == "language_modeling":
            given = [
                *rows,
                [tokenizer.eot, *tokenizer.encode((shots + item["context"].strip() + self.delimiter).strip())],
            ]
        return [Option(row, len(row) - shared_length(given)) for row in rows]

    def is_right(self, index: int, options: list[Option], results: list[Result]) -> bool:
        if self.kind == "language_modeling":
            return results[0].greedy
        losses = [-r.logprob / o.scored if o.scored else math.inf for o, r in zip(options, results, strict=True)]
        return losses.index(min(losses)) == self.items[index]["gold"]


def download_bundle(folder: Path, url: str = BUNDLE_URL) -> None:
    if (folder / "core.yaml").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            with zipfile.ZipFile(urllib.request.urlretrieve(url, Path(scratch, "bundle.zip"))[0]) as archive:
                archive.extractall(scratch)
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot download {url} ({first_line(error)}): unzip a copy and give its folder") from None
        for path in sorted(Path(scratch, "eval_bundle").iterdir(), key=lambda path: path.name == "core.yaml"):
            if not (folder / path.name).exists():
                shutil.move(path, folder)


def read_tasks(folder: Path) -> list[Task]:
    if not (folder / "core.yaml").is_file():
        raise UserError(f"{folder} has no core.yaml: add --download to fetch nanochat's bundle into it")
    yaml, path, tasks = require("yaml", "eval"), folder, []

    def text(name: str) -> str:
        nonlocal path
        path = folder / name
        return "".join(read_text(path, str(path)))

    try:
        baselines = {
            row["Eval Task"]: row["Random baseline"] for row in csv.DictReader(text("eval_meta_data.csv").split("\n"))
        }
        for entry in yaml.safe_load(text("core.yaml"))["icl_tasks"]:
            label, kind, shots = entry["label"], entry["icl_task_type"], entry["num_fewshot"][0]
            baseline, delimiter = float(baselines[label]) / 100, entry.get("continuation_delimiter", " ")
            items = [json.loads(line) for line in text(f"eval_data/{entry['dataset_uri']}").split("\n") if line.strip()]
            random.Random(1337).shuffle(items)
            task = Task(label, kind, shots, delimiter, baseline, items)
            if len(items) <= shots or not all(0 <= item.get("gold", 0) < len(task.texts(item)) for item in items):
                raise ValueError("too few items for its shots, or a gold answer that is not an option")
            tasks.append(task)
    except (KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(
            f"{path} is not as in nanochat's bundle ({type(error).__name__}: {first_line(error)})"
        ) from None
    return tasks


def score_task(model: GPT, tokenizer: Tokenizer, task: Task, limit: int | None) -> dict[str, Any]:
    if limit:  # nanochat draws the shots from the items that it keeps, and fails if they are too few
        task = replace(task, items=task.items[: max(limit, task.shots + 1)])
    groups = [task.options(index, tokenizer) for index in range(len(task.items))[:limit]]
    results = score_options(model, groups, task.label)
    correct = sum(task.is_right(index, groups[index], result) for index, result in enumerate(results))
    accuracy = correct / len(groups)
    error = math.sqrt(accuracy * (1 - accuracy) / len(groups))
    centred = dict(centred=(accuracy - task.baseline) / (1 - task.baseline), centred_stderr=error / (1 - task.baseline))
    return dict(task=task.label, items=len(groups), correct=correct, accuracy=accuracy, stderr=error, **centred)


def pooled(scores: list[dict[str, Any]], whole: bool) -> dict[str, Any]:
    """The mean centred accuracy. It is CORE only over every item of all the tasks."""
    name = "CORE" if whole and len(scores) == CORE_TASKS else f"mean of {len(scores)} tasks"
    error = math.hypot(*(score["centred_stderr"] for score in scores)) / len(scores)
    return dict(task=name, centred=sum(score["centred"] for score in scores) / len(scores), centred_stderr=error)
