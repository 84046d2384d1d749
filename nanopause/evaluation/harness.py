"""The adapter for EleutherAI's lm-eval."""

from collections import defaultdict
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.decoder import Sampling
from nanopause.decode.generation import Sample, stream
from nanopause.devices.ranks import gather, rank, world_size
from nanopause.errors import UserError
from nanopause.evaluation.options import Option, score_options, shared_length
from nanopause.model import GPT

GENERATION_BATCH = 16


class NanopauseLM(LM):
    """Under torchrun every rank gets every request and returns every result, but computes only its share."""

    def __init__(self, model: GPT, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    def encode(self, text: str) -> list[int]:
        return [self.tokenizer.eot, *self.tokenizer.encode(text)]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        groups: dict[str, list[Option]] = defaultdict(list)
        for context, continuation in (request.args for request in requests):
            tokens = self.encode(context + continuation)  # a context's trailing space belongs to what follows it
            groups[context].append(Option(tokens, len(tokens) - shared_length([tokens, self.encode(context.rstrip())])))
        chunks = [
            (context, options[i : i + 8]) for context, options in groups.items() for i in range(0, len(options), 8)
        ]
        results: dict[str, list[tuple[float, bool]]] = defaultdict(list)
        for (context, _), found in zip(chunks, score_options(self.model, [chunk for _, chunk in chunks]), strict=True):
            results[context] += found
        return [results[request.args[0]].pop(0) for request in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        seq_len, totals = self.model.config.seq_len, [0.0] * len(requests)
        texts = (self.encode(request.args[0]) for request in requests)
        rows = [
            (i, text[at : at + seq_len + 1]) for i, text in enumerate(texts) for at in range(0, len(text) - 1, seq_len)
        ]
        results = score_options(self.model, [[Option(row, len(row) - 1)] for _, row in rows])
        for (i, _), (result,) in zip(rows, results, strict=True):
            totals[i] += result.logprob
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike, texts = defaultdict(list), {}
        for index in range(rank(), len(requests), world_size()):
            alike[repr(requests[index].args[1])].append(index)
        for indices in alike.values():
            keys = requests[indices[0]].args[1]
            stops = [keys["until"]] if isinstance(keys.get("until"), str) else keys.get("until") or []
            temperature = keys.get("temperature", 1.0 if keys.get("do_sample") else 0.0) * keys.get("do_sample", True)
            for start in range(0, len(indices), GENERATION_BATCH):
                batch = indices[start : start + GENERATION_BATCH]
                samples = [Sample(requests[index].args[0]) for index in batch]
                limit = keys.get("max_gen_toks", 256)
                sampling = Sampling(limit, temperature, keys.get("top_k", 0), keys.get("top_p", 1.0), seed=batch[0])
                for _ in stream(self.model, self.tokenizer, samples, sampling):
                    if all(any(stop in sample.text for stop in stops if stop) for sample in samples):
                        break
                for index, sample in zip(batch, samples, strict=True):
                    texts[index] = min(
                        (sample.text.split(stop)[0] for stop in stops if stop), key=len, default=sample.text
                    )
        texts = {index: text for part in gather(texts) for index, text in part.items()}
        return [texts[index] for index in range(len(requests))]


def run_tasks(
    model: GPT, tokenizer: Tokenizer, names: list[str], folder: str | None, limit: int | None
) -> list[dict[str, Any]]:
    """Tasks by name. Those defined in `folder` come first, and spare the slow listing of lm-eval's own."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    if unknown := set(names) - set(manager.all_tasks):
        raise UserError(
            f"lm-eval has no task {', '.join(unknown)}: `lm_eval ls tasks` lists them, --include_path adds more"
        )
    report = simple_evaluate(
        NanopauseLM(model, tokenizer), tasks=names, limit=limit, task_manager=manager, log_samples=False
    )
    results = report["results"] if report else {}  # lm-eval reports on the first rank only
    return [
        dict(task=name) | {key.removesuffix(",none"): value for key, value in metrics.items() if "," in key}
        for name, metrics in results.items()
    ]
