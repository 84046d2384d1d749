"""Sample from a trained model.

    python sample.py out/demo --prompt "def " --temperature 0.8 --top_p 0.95
    python sample.py out/demo --prompt "import " --prompt "class " --num_samples 2 --json
    echo "Once upon a time" | python sample.py out/demo --prompt_file -

From Python:

    model, tokenizer = load("out/demo")
    print(generate(model, tokenizer, "def ", max_new_tokens=100, top_k=40)[0].text)
"""

import codecs
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanopause.configurator import fill, parse_flags
from nanopause.data.readers import decoded, read_text
from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.decoder import Decoder, Sampling
from nanopause.devices.hardware import LOW_PRECISIONS, Hardware, open_device, resolve_precision
from nanopause.errors import UserError, say, script
from nanopause.model import GPT
from nanopause.runs.checkpoint import open_checkpoint


@dataclass(frozen=True)
class Options:
    prompt: list[str] = field(default_factory=list)  # repeat it for a batch; with none, piped input is the prompt
    prompt_file: list[str] = field(default_factory=list)  # a file that is one prompt; - is standard input
    encoding: str = "utf-8"  # of those files
    num_samples: int = 1  # of each prompt
    json: bool = False  # a line of JSON for each sample


@dataclass
class Sample:
    prompt: str
    text: str = ""  # what follows the prompt
    tokens: list[int] = field(default_factory=list)  # the new ones, with end-of-text if it came
    logprobs: list[float] = field(default_factory=list)  # under the model, before temperature and truncation


def load(run: str | Path, device: str = "auto", precision: str = "auto") -> tuple[GPT, Tokenizer]:
    """A run's newest checkpoint, or one checkpoint, ready for inference."""
    checkpoint, where = open_checkpoint(run), open_device(device)
    if precision in LOW_PRECISIONS:
        say(f"{precision} is for training: this runs in bf16")
    dtype = torch.float32 if resolve_precision(precision, where) == "fp32" else torch.bfloat16
    return checkpoint.model().for_inference(dtype).to(where), checkpoint.tokenizer()


def stream(
    model: GPT, tokenizer: Tokenizer, samples: list[Sample], sampling: Sampling, fast: bool | None = None
) -> Iterator[None]:
    """Extend the samples as one batch, pausing after each step. Each ends on its own, and no character is split."""
    prompts = [[tokenizer.eot, *tokenizer.encode(sample.prompt)] for sample in samples]
    decoder = Decoder(model, tokenizer, len(prompts), max(map(len, prompts)) + sampling.max_new_tokens, sampling, fast)
    decoder.prefill(prompts)
    running = {row: codecs.getincrementaldecoder("utf-8")("replace") for row in range(len(samples))}
    for step, (tokens, logprobs) in enumerate(decoder.steps(), 1):
        for row, characters in list(running.items()):
            ends = tokens[row] in tokenizer.stops or step == sampling.max_new_tokens
            samples[row].text += characters.decode(tokenizer.decode_bytes([tokens[row]]), final=ends)
            samples[row].tokens.append(tokens[row])
            samples[row].logprobs.append(logprobs[row])
            if ends:
                del running[row]
        yield
        if not running:
            return


def generate(
    model: GPT, tokenizer: Tokenizer, prompts: str | list[str], num_samples: int = 1, **sampling: Any
) -> list[Sample]:
    """`num_samples` samples of each prompt. `sampling` is max_new_tokens, temperature, top_k, top_p and seed."""
    samples = [Sample(p) for p in ([prompts] if isinstance(prompts, str) else prompts) for _ in range(num_samples)]
    for _ in stream(model, tokenizer, samples, Sampling(**sampling)) if samples else ():
        pass
    return samples


def read_prompts(options: Options) -> list[str]:
    if any("\ud800" <= character <= "\udfff" for prompt in options.prompt for character in prompt):
        raise UserError("--prompt is not valid text in this locale: put it in a --prompt_file")
    piped = not options.prompt and sys.stdin is not None and not sys.stdin.isatty()
    files = [
        decoded(sys.stdin.buffer, "standard input", options.encoding)
        if name == "-"
        else read_text(Path(name), name, options.encoding)
        for name in options.prompt_file or ["-"] * piped
    ]
    return options.prompt + ["".join(blocks) for blocks in files] or [""]


@script
def main() -> None:
    started = time.perf_counter()
    runs, flags = parse_flags(__doc__, Options, Sampling, Hardware)
    options, sampling, hardware = fill(Options, flags), fill(Sampling, flags), fill(Hardware, flags)
    if len(runs) != 1:
        raise UserError('give one run, and put the prompt in quotes: python sample.py RUN --prompt "some text"')
    if options.num_samples < 1:
        raise UserError("num_samples must be above 0")
    if hardware.attention not in ("auto", "sdpa"):
        raise UserError(f"attention={hardware.attention} cannot read a cache: leave --attention out")
    samples = [Sample(prompt) for prompt in read_prompts(options) for _ in range(options.num_samples)]
    model, tokenizer = load(runs[0], hardware.device, hardware.precision)

    # The first sample is shown as it comes, and the others when all are done.
    live = not options.json
    print(samples[0].prompt * live, end="", flush=True)
    first, shown = None, 0
    for _ in stream(model, tokenizer, samples, sampling, hardware.compile):
        first = first or time.perf_counter()
        if live:
            print(samples[0].text[shown:], end="", flush=True)
            shown = len(samples[0].text)
    ended = time.perf_counter()
    for index, sample in enumerate(samples):
        print(json.dumps(asdict(sample)) if options.json else f"---\n{sample.prompt}{sample.text}" if index else "")
    if first:
        count = sum(len(sample.tokens) for sample in samples)
        rate = f", then {(count - len(samples)) / (ended - first):,.1f} tokens/s" * (count > len(samples))
        say(f"{count} tokens; time to first token {first - started:.2f} s{rate}")


if __name__ == "__main__":
    main()
