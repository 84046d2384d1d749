"""The cached decode step: the model's forward on one token, then sampling.

The first token of a call always comes from the weights as they are. Packing them, compiling and capturing come after
it, and only where the work repays them.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.cache import Cache, prefill
from nanopause.decode.graphs import capture
from nanopause.decode.one_pass import prefill_and_predict, suits_one_pass
from nanopause.decode.replay import Replayed
from nanopause.decode.sampling import Draw, Sampling, choose, draw
from nanopause.decode.stepper import advance_for_compiled, with_thin_leaves
from nanopause.decode.thin import Copies
from nanopause.decode.twins import has_hooks, shallow_copy
from nanopause.devices.fast_path import compiler_works
from nanopause.devices.kernel_checks import failure, relative_error
from nanopause.errors import UserError, first_line, say
from nanopause.model import GPT

REPAYS_PACKING = 32  # steps of one call, on a CPU
WORTH_PACKING = 2**22  # parameters; a smaller model stays in the processor's cache
REPAYS_COMPILING = {"cpu": 30_000, "cuda": 300_000}  # steps times layers, over all of a decoder's calls


class Decoder:
    """Decodes batches of one size, up to `capacity` positions.

    `fast` forces compiling on or off. `quantize="int8"` takes 8-bit weights. `exact` forbids 16-bit ones.
    """

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        batch: int,
        capacity: int,
        sampling: Sampling,
        fast: bool | None = None,
        quantize: str | None = None,
        exact: bool = False,
    ) -> None:
        if quantize not in (None, "int8"):
            raise UserError(f"quantize must be int8 or None, not {quantize!r}")
        self.device = model.embed.weight.device
        self.fast, self.quantize, self.exact = fast, quantize, exact
        self.copies, self.generator = Copies(quantize), torch.Generator(self.device)
        self.steps_taken = 0
        self.verdicts: dict[Any, bool] = {}  # of compiles_right
        self.graph: torch.cuda.CUDAGraph | None = None
        self.captured: Any = None  # all that the graph depends on
        self.tokenizer, self.token, self.capacity = None, torch.empty(0), 0  # type: ignore[var-annotated]
        self.reuse(model, tokenizer, batch, capacity, sampling)

    def reuse(self, model: GPT, tokenizer: Tokenizer, batch: int, capacity: int, sampling: Sampling) -> None:
        """Get ready for another call, keeping whatever still serves."""
        self.model, self.sampling = shallow_copy(model).eval(), sampling
        self.draw: Draw = draw
        if tokenizer is not self.tokenizer:
            self.tokenizer = tokenizer  # type: ignore[assignment]
            self.silent = torch.tensor(tokenizer.silent_ids(model.config.vocab_size), device=self.device).long()
        if batch != len(self.token) or self.shape != (model.config, model.dtype):
            self.shape: Any = model.config, model.dtype
            self.cache, self.capacity = Cache(model, batch), 0
            self.token = torch.zeros(batch, 1, dtype=torch.long, device=self.device)
            self.logprob = torch.zeros(batch, 1, device=self.device)
        self.capacity = max(self.capacity, capacity)
        self.cache.reserve(self.capacity)
        self.fed: list[int] = []  # the first row's tokens that are in the cache
        self.first_logits: Tensor | None = None
        self.slow_down()

    @torch.no_grad()
    def prefill(self, prompts: list[list[int]]) -> None:
        """Start from these prompts."""
        if len(prompts) != len(self.token) or max(map(len, prompts)) + self.sampling.max_new_tokens > self.capacity:
            raise ValueError(f"this decoder takes {len(self.token)} prompts and {self.capacity} positions")
        tokens = self.cache.start(prompts)
        if len(prompts) > 1 and all(prompt == prompts[0] for prompt in prompts):  # samples of one prompt share the work
            one = Cache(self.model, 1)
            self.read(tokens[:1], one)
            self.cache.broadcast(one)
        else:
            self.read(tokens, self.cache)
        self.fed = prompts[0][:-1]
        self.generator.manual_seed(self.sampling.seed)

    @torch.no_grad()
    def extend(self, tokens: list[int]) -> None:
        """As `prefill` for one row, such as a whole conversation, of which only what is new is computed."""
        known = next((i for i, (a, b) in enumerate(zip(self.fed, tokens[:-1], strict=False)) if a != b), None)
        known = min(len(self.fed), len(tokens) - 1) if known is None else known
        if known < self.cache.length and not self.cache.can_go_back():
            known = 0
        if not self.fed:
            self.generator.manual_seed(self.sampling.seed)
        self.capacity = max(self.capacity, len(tokens) + self.sampling.max_new_tokens)
        self.cache.reserve(self.capacity)
        self.cache.seek(known)
        self.read(torch.tensor([tokens[known:]], device=self.device), self.cache)
        self.fed = tokens[:-1]

    def read(self, tokens: Tensor, cache: Cache) -> None:
        """The last token goes through the first step, unless one pass can give that step's logits too."""
        self.token.copy_(tokens[:, -1:])
        self.first_logits = None
        if suits_one_pass(self.model):
            self.first_logits = prefill_and_predict(self.model, tokens, cache).expand(len(self.token), -1)
        else:
            prefill(self.model, tokens[:, :-1], cache)

    def logits(self, model: GPT, cache: Cache) -> Tensor:
        span = advance_for_compiled(cache) if self.compiled else cache.advance(1)
        return model(self.token, span=span, cache=cache)[:, 0]

    def forward_of(self, model: GPT) -> Callable[[], Tensor]:
        return partial(self.logits, model, self.cache)

    @torch.no_grad()
    def step(self, forward: Callable[[], Tensor]) -> None:
        """Feed `token` in, and overwrite it with the next one."""
        logits = forward() if self.first_logits is None else self.first_logits
        self.first_logits = None
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
        scores = logprobs.index_fill(1, self.silent, -torch.inf) if len(self.silent) else logprobs
        self.token.copy_(choose(scores, self.sampling, self.generator, self.draw))
        torch.gather(logprobs, 1, self.token, out=self.logprob)

    def wants_compiling(self) -> bool:
        work = (self.steps_taken + self.sampling.max_new_tokens) * self.model.config.n_layer
        repays = work >= REPAYS_COMPILING.get(self.device.type, float("inf"))
        needed = bool(self.quantize)  # only the compiler makes 8-bit weights quick
        return (repays or needed if self.fast is None else self.fast) and compiler_works(self.device)

    def wants_packing(self) -> bool:
        if self.device.type != "cpu" or self.exact or getattr(self.model, "keeps_fp32", False):
            return False
        large = sum(p.numel() for p in self.model.parameters()) >= WORTH_PACKING
        return large and (bool(self.fast) or self.sampling.max_new_tokens >= REPAYS_PACKING)

    def slow_down(self) -> None:
        """Take the model as it is, for a call's first token."""
        self.compiled, self.forward = False, self.forward_of(self.model)

    @torch.no_grad()
    def speed_up(self) -> None:
        """Choose the step for the rest of this call."""
        self.compiled = self.wants_compiling()
        copies = self.copies if self.quantize or self.wants_packing() else None
        stepper = self.model
        if copies or self.compiled:
            stepper = with_thin_leaves(self.model, copies, self.compiled, len(self.token))
        # A check or a replay would call a user's hooks too often or too seldom.
        checked = self.compiled and (self.device.type != "cpu" or not has_hooks(self.model))
        if checked and not self.compiles_right(stepper):
            stepper, checked = with_thin_leaves(self.model, copies, False), False
        self.forward = self.forward_of(stepper)
        if self.device.type == "cuda" and self.fast is not False:
            self.capture_fastest(stepper)
        elif self.device.type == "cpu" and checked:
            self.forward = Replayed(self.forward, self.cache, self.token, self.capacity)

    def step_error(self, stepper: GPT) -> float:
        return relative_error(*(self.logits(model, copy.deepcopy(self.cache)) for model in (stepper, self.model)))

    def compiles_right(self, stepper: GPT) -> bool:
        """Whether the compiled step agrees with the plain one. Each shape is compiled anew, and so is checked once."""
        shape = self.shape, len(self.token)
        if shape not in self.verdicts:
            tolerance = 0.3 if self.quantize and self.device.type == "cpu" else 0.1  # a CPU has no other quick int8
            reason = failure(partial(self.step_error, stepper), tolerance)
            if reason:
                say(f"decoding without compiling: {reason}")
            self.verdicts[shape] = not reason
        return self.verdicts[shape]

    def capture_fastest(self, stepper: GPT) -> None:
        """None of these kernels is used before it has agreed with the plain step on this GPU."""
        tensors = [*self.model.parameters(), *self.model.buffers(), self.token, self.silent]
        tensors += [ring.k for layer in self.cache.layers for ring in layer]
        settings = replace(self.sampling, max_new_tokens=0, seed=0), self.compiled, self.copies.version, self.capacity
        depends_on = [x.data_ptr() for x in tensors], settings
        if self.graph and self.captured == depends_on:
            return
        self.graph, self.captured = None, depends_on

        candidates = [stepper]
        if find_spec("triton"):
            from nanopause.decode import fused

            if self.compiled and not self.quantize:
                candidates += filter(None, [fused.checked_model(self.model, len(self.token), self.capacity)])
            if self.sampling.top_p < 1:
                self.draw = fused.checked_draw(draw, self.model.config.vocab_size, self.device)
        self.forward = self.forward_of(candidates[0])
        if self.sampling.top_p < 1 and self.draw is draw:
            return  # the plain draw asks the host when to stop, which no graph can hold
        try:
            graphs = [
                capture(
                    partial(self.step, self.forward_of(model)), self.cache, self.capacity, self.generator, self.token
                )
                for model in candidates
            ]
            self.graph = min(graphs, key=lambda timed: timed[1])[0]
        except RuntimeError as error:
            say(f"decoding without a CUDA graph: {first_line(error)}")

    def steps(self) -> Iterator[tuple[list[int], list[float]]]:
        """Each step's tokens and their log-probabilities. A GPU runs a few steps ahead of what has been handed out."""
        queued: deque[tuple[Tensor, Tensor, torch.cuda.Event | None]] = deque()
        newest = self.token[0].tolist()
        self.slow_down()
        for index in range(self.sampling.max_new_tokens):
            if index == 1:
                self.speed_up()
            replays = index > 0 and self.graph is not None
            if replays and self.graph:
                self.graph.replay()
                self.cache.length += 1
            else:
                self.step(self.forward)
            self.steps_taken += 1
            token, logprob = (x.to("cpu", non_blocking=replays, copy=True) for x in (self.token, self.logprob))
            queued.append((token, logprob, torch.cuda.current_stream().record_event() if replays else None))
            while len(queued) > (min(4, self.sampling.max_new_tokens - 1 - index) if replays else 0):
                token, logprob, copied = queued.popleft()
                if copied:
                    copied.synchronize()
                self.fed += newest
                newest = token[0].tolist()
                yield token[:, 0].tolist(), logprob[:, 0].tolist()
