"""The cached decode step: both streams of one token, then sampling, with nothing that waits for the host."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.cache import Cache, prefill
from nanopause.errors import UserError, first_line, say
from nanopause.model import GPT


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # keep this many of the likeliest tokens; 0 keeps all
    top_p: float = 1.0  # of those, keep the likeliest until their probability reaches this
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.temperature, self.top_k, self.seed) < 0:
            raise UserError("max_new_tokens, temperature, top_k and seed must not be negative")
        if not 0 < self.top_p <= 1:
            raise UserError("top_p must be above 0 and at most 1")


def draw(scores: Tensor, race: Tensor, top_p: float) -> Tensor:
    """The winner of `race`, which is `scores` plus Gumbel noise, among each row's nucleus. It takes no sort.

    A winner outside the nucleus shows that every token at or below it is outside too, so those leave the race.
    """
    winner = race.argmax(dim=1, keepdim=True)
    probabilities = scores.softmax(dim=1)
    while True:
        above = scores > scores.gather(1, winner)
        outside = (probabilities * above).sum(dim=1, keepdim=True) >= top_p
        if not outside.any():
            return winner
        winner = torch.where(outside, race.masked_fill(~above, -torch.inf).argmax(dim=1, keepdim=True), winner)


class Decoder:
    """Decodes batches of one size, up to `capacity` positions. On CUDA, one captured graph serves every call."""

    def __init__(
        self, model: GPT, tokenizer: Tokenizer, batch: int, capacity: int, sampling: Sampling, fast: bool | None = None
    ) -> None:
        self.model, self.stepper, self.sampling, self.capacity = model, model, sampling, capacity
        self.device, self.draw = model.embed.weight.device, draw
        self.generator = torch.Generator(self.device)
        self.graph: torch.cuda.CUDAGraph | None = None

        self.silent = None  # a mask of the ids that are never sampled
        if ids := tokenizer.silent_ids(model.config.vocab_size):
            self.silent = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=self.device)
            self.silent[ids] = True

        self.cache = Cache(model, batch)
        self.cache.reserve(capacity)
        self.token = torch.zeros(batch, 1, dtype=torch.long, device=self.device)
        self.logprob = torch.zeros(batch, 1, device=self.device)
        if self.device.type == "cuda" and fast is not False:
            self.speed_up()

    @torch.no_grad()
    def step(self) -> None:
        """Feed `token` in, and overwrite it with the next one."""
        logprobs = self.stepper(self.token, cache=self.cache)[:, 0].log_softmax(dim=1, dtype=torch.float32)
        self.token.copy_(self.choose(logprobs))
        torch.gather(logprobs, 1, self.token, out=self.logprob)

    def choose(self, scores: Tensor) -> Tensor:
        temperature, top_k, top_p = self.sampling.temperature, self.sampling.top_k, self.sampling.top_p
        if self.silent is not None:
            scores = scores.masked_fill(self.silent, -torch.inf)
        if temperature < 1e-6:
            return scores.argmax(dim=1, keepdim=True)
        ids = None
        if 0 < top_k < scores.size(1):
            scores, ids = scores.topk(top_k, sorted=False)
        scores = scores / temperature
        noise = torch.empty_like(scores).uniform_(1e-20, 1, generator=self.generator).log_().neg_().log_()
        winner = self.draw(scores, scores - noise, top_p) if top_p < 1 else (scores - noise).argmax(dim=1, keepdim=True)
        return winner if ids is None else ids.gather(1, winner)

    def use_kernels(self) -> None:
        """Take the fused kernels, each where it agrees with the plain code on this model."""
        from nanopause.decode.fused import checked_draw, checked_model  # needs Triton

        self.stepper = checked_model(self.model, len(self.token), self.capacity) or self.model
        if self.sampling.top_p < 1:
            self.draw = checked_draw(draw, self.model.config.vocab_size, self.device)

    def speed_up(self) -> None:
        try:
            self.use_kernels()
        except ModuleNotFoundError as error:
            say(f"decoding without fused kernels: {error.name} is not installed")
        if self.sampling.top_p < 1 and self.draw is draw:
            return  # the plain draw asks the host when to stop, which no graph can hold
        try:
            self.capture()
        except RuntimeError as error:
            say(f"decoding without a CUDA graph: {first_line(error)}")

    def capture(self) -> None:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        graph.register_generator_state(self.generator)  # newer torch does this unasked
        side.wait_stream(torch.cuda.current_stream())
        for context in (torch.cuda.stream(side), torch.cuda.graph(graph, stream=side)):  # warm up, then capture
            self.cache.length = self.capacity - 1  # so that the step's shapes cover the whole of each ring
            with context:
                self.step()
        torch.cuda.synchronize()
        self.graph = graph

    @torch.no_grad()
    def prefill(self, prompts: list[list[int]]) -> None:
        """Cache all but the last token of each prompt. That one goes through the ordinary step."""
        if len(prompts) != len(self.token) or max(map(len, prompts)) + self.sampling.max_new_tokens > self.capacity:
            raise ValueError(f"this decoder takes {len(self.token)} prompts and {self.capacity} positions")
        tokens = self.cache.start(prompts)
        if len(prompts) > 1 and all(prompt == prompts[0] for prompt in prompts):  # samples of one prompt share the work
            one = Cache(self.model, 1)
            prefill(self.model, tokens[:1, :-1], one)
            self.cache.broadcast(one)
        else:
            prefill(self.model, tokens[:, :-1], self.cache)
        self.token.copy_(tokens[:, -1:])
        self.generator.manual_seed(self.sampling.seed)

    def steps(self) -> Iterator[tuple[list[int], list[float]]]:
        """Each step's tokens and their log-probabilities. A GPU runs a few steps ahead of what has been handed out."""
        ahead = 4 if self.graph else 0
        queued: deque[tuple[Tensor, Tensor, torch.cuda.Event | None]] = deque()
        for left in reversed(range(self.sampling.max_new_tokens)):
            (self.graph.replay if self.graph else self.step)()
            token, logprob = (x.to("cpu", non_blocking=ahead > 0, copy=True) for x in (self.token, self.logprob))
            queued.append((token, logprob, torch.cuda.current_stream().record_event() if ahead else None))
            while len(queued) > min(ahead, left):
                token, logprob, copied = queued.popleft()
                if copied:
                    copied.synchronize()
                yield token[:, 0].tolist(), logprob[:, 0].tolist()
