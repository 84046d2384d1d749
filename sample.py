"""Sample from a trained model.

    python sample.py out/demo --prompt "def " --temperature 0.8 --top_p 0.95
    python sample.py out/demo --prompt "import " --prompt "class " --num_samples 2 --json
    echo "Once upon a time" | python sample.py out/demo --prompt_file -

From Python:

    model, tokenizer = load("out/demo")
    print(generate(model, tokenizer, "def ", max_new_tokens=100, top_k=40)[0].text)
"""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nanopause.configurator import PathName, fill, parse_flags
from nanopause.data.readers import decoded, read_text
from nanopause.decode import Sampling
from nanopause.decode.generation import Sample, generate, load, stream
from nanopause.devices.hardware import Hardware
from nanopause.errors import UserError, say, script

__all__ = ["Sample", "generate", "load", "main"]


@dataclass(frozen=True)
class Options:
    prompt: list[str] = field(default_factory=list)  # repeat it for a batch; with none, piped input is the prompt
    prompt_file: list[PathName] = field(default_factory=list)  # a file that is one prompt; - is standard input
    encoding: str = "utf-8"  # of those files
    num_samples: int = 1  # of each prompt
    json: bool = False  # a line of JSON for each sample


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
