"""The adapter for EleutherAI's lm-eval. It splits, cuts and stops as lm-eval's own HFLM does."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.beams import beam_search
from nanopause.decode.generation import Sample, decoder_for, stream_tokens
from nanopause.decode.sampling import Sampling
from nanopause.devices.ranks import gather, rank, world_size
from nanopause.errors import UserError
from nanopause.evaluation.options import Option, score_options
from nanopause.model import GPT

GENERATION_BATCH = 16
OPTIONS_A_GROUP = 8
NO_EFFECT = dict(num_beams=1, repetition_penalty=1, length_penalty=1, no_repeat_ngram_size=0, min_p=0)


def read_arguments(arguments: dict[str, Any]) -> tuple[Sampling, list[str], int]:
    """A task's generation_kwargs as our sampling, its stop strings and the number of beams."""
    keys = normalize_gen_kwargs(arguments, Sampling.max_new_tokens)
    limit, stops, samples = keys.pop("max_gen_toks"), keys.pop("until"), keys.pop("do_sample")
    temperature = float(keys.pop("temperature", 1))
    top_k, top_p = keys.pop("top_k", 50), keys.pop("top_p", 1.0)  # the defaults of transformers
    beams = 1 if samples else keys.pop("num_beams", 1)
    if unknown := [f"{key}={value}" for key, value in keys.items() if value != NO_EFFECT.get(key)]:
        fix = "export the model with convert.py, and run `lm_eval --model hf` on that"
        raise UserError(f"this task generates with {', '.join(unknown)}, which nanopause's decoder lacks: {fix}")
    sampling = Sampling(limit, temperature, max(0, top_k or 0), top_p or 1.0) if samples else Sampling(limit, 0.0)
    return sampling, [stop for stop in stops if stop], beams


def in_parts(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class NanopauseLM(TemplateLM):
    """Under torchrun every rank gets every request and returns every result, but computes only its share."""

    def __init__(self, model: GPT, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model, self.tokenizer, self.max_length = model, tokenizer, model.config.context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eot

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokens = self.tokenizer.encode(string)
        return tokens if add_special_tokens is False else [self.tokenizer.eot, *tokens]

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """A request is (key, context, continuation). Those with one context share the work on it."""
        alike = defaultdict(list)
        for index, (_, context, _) in enumerate(requests):
            alike[tuple(context)].append(index)
        groups = [group for indices in alike.values() for group in in_parts(indices, OPTIONS_A_GROUP)]
        options = [Option(context + continuation, len(continuation)) for _, context, continuation in requests]
        longest = self.max_length + 1  # the last token is only a target
        scored = score_options(self.model, [[options[index] for index in group] for group in groups], "", longest)
        results: dict[int, tuple[float, bool]] = {}
        for group, found in zip(groups, scored, strict=True):
            results.update(zip(group, found, strict=True))
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows, totals = [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            tokens = self.tokenizer.encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.tokenizer.eot, self.max_length, context_len=1):
                windows.append((index, *make_disjoint_window(window)))
        for (index, _, _), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def sample(self, prompts: list[list[int]], sampling: Sampling, stops: list[str]) -> list[list[int]]:
        samples = [Sample("") for _ in prompts]
        with decoder_for(self.model, self.tokenizer, prompts, sampling, exact=True) as decoder:
            for _ in stream_tokens(decoder, self.tokenizer, samples):
                running = [sample for sample in samples if sample.tokens[-1] not in self.tokenizer.stops]
                if all(any(stop in sample.text for stop in stops) for sample in running):
                    break
        return [sample.tokens for sample in samples]

    def search(self, prompt: list[int], beams: int, limit: int, stops: list[str]) -> list[int]:
        """As HFLM at batch size 1, which ends the search once the leading beam has a stop among its last tokens."""
        tokenizer = self.tokenizer
        eos = tokenizer.stops[0]
        reach = {stop: len(tokenizer.encode(stop)) + 2 for stop in stops}

        def has_stopped(beam: list[int]) -> bool:
            return beam[-1] == eos or any(s in tokenizer.decode(beam[-reach[s] :]) for s in stops)

        return beam_search(self.model, prompt, beams, limit, tokenizer.stops, has_stopped)

    def complete(self, contexts: list[str], sampling: Sampling, stops: list[str], beams: int) -> list[str]:
        prompts = [self.tok_encode(context) for context in contexts]
        if (room := self.max_length - sampling.max_new_tokens) > 0:  # HFLM fails without room, and our windows slide
            prompts = [prompt[-room:] for prompt in prompts]
        if beams > 1:
            answers = [self.search(prompt, beams, sampling.max_new_tokens, stops) for prompt in prompts]
        else:
            answers = self.sample(prompts, sampling, stops)
        return [postprocess_generated_text(self.tokenizer.decode(tokens), stops, None) for tokens in answers]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        texts: dict[int, str] = {}
        for index in range(rank(), len(requests), world_size()):
            alike[repr(requests[index].args[1])].append(index)
        for indices in alike.values():
            sampling, stops, beams = read_arguments(requests[indices[0]].args[1])
            for batch in in_parts(indices, GENERATION_BATCH):
                contexts = [requests[index].args[0] for index in batch]
                answers = self.complete(contexts, replace(sampling, seed=batch[0]), stops, beams)
                texts |= dict(zip(batch, answers, strict=True))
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
