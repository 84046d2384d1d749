"""Sample from a trained model.

    python sample.py out/demo --prompt "def " --temperature 0.8 --top_p 0.95
    python sample.py out/demo --prompt "import " --prompt "class " --num_samples 2 --json
    echo "Once upon a time" | python sample.py out/demo --prompt_file -
    python sample.py out/instruct --chat --system "Answer in one line."

From Python:

    model, tokenizer = load("out/demo")
    print(generate(model, tokenizer, "def ", max_new_tokens=100, top_k=40)[0].text)
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from nanopause.configurator import PathName, fill, parse_flags
from nanopause.data.chat import Chat
from nanopause.data.readers import decoded, read_text
from nanopause.decode import Sampling
from nanopause.decode.chat import Conversation, opening, prompt_tokens
from nanopause.decode.generation import Sample, decoder_for, generate, load, stream_tokens
from nanopause.devices.fast_path import DeviceSettings
from nanopause.errors import UserError, say, script

__all__ = ["Sample", "generate", "load", "main"]


@dataclass(frozen=True)
class Options:
    prompt: list[str] = field(default_factory=list)  # repeat it for a batch; with none, piped input is the prompt
    prompt_file: list[PathName] = field(default_factory=list)  # a file that is one prompt; - is standard input
    encoding: str = "utf-8"  # of those files
    num_samples: int = 1  # of each prompt
    json: bool = False  # a line of JSON for each sample
    chat: bool = False  # talk through the chat template: a line is a turn, and a prompt is answered once
    system: str | None = None  # the system message of a chat
    quantize: Literal["int8"] | None = None  # 8-bit weights: faster, and not exact

    def __post_init__(self) -> None:
        if self.num_samples < 1:
            raise UserError("num_samples must be above 0")
        if self.system is not None and not self.chat:
            raise UserError("--system is a chat's system message: add --chat")
        if self.is_conversation and self.num_samples > 1:
            raise UserError("a conversation has one answer a turn: leave --num_samples out, or add --prompt")

    @property
    def is_conversation(self) -> bool:
        return self.chat and not self.prompt and not self.prompt_file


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


def show(steps: Iterator[None], sample: Sample, live: bool) -> list[float]:
    """Take all the steps, printing the sample as it comes. Returns the time of each."""
    times, shown = [], 0
    for _ in steps:
        times.append(time.perf_counter())
        if live:
            print(sample.text[shown:], end="", flush=True)
            shown = len(sample.text)
    return times


def report_speed(samples: list[Sample], started: float, times: list[float]) -> None:
    """The rate counts from the second token, since weights are packed and the step is compiled before it."""
    count = sum(len(sample.tokens) for sample in samples)
    message = f"{count} tokens; time to first token {times[0] - started:.2f} s"
    if later := sum(len(sample.tokens[2:]) for sample in samples):
        message += f", then {later / (times[-1] - times[1]):,.1f} tokens/s"
    say(message)


def typed_lines() -> Iterator[str]:
    """What the user says, until Ctrl-D. Blank lines are skipped."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        say("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        with suppress(ImportError):  # Windows edits lines by itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    with suppress(EOFError):
        while True:
            line = input("\n> " if at_terminal else "").removeprefix("\ufeff").rstrip("\r")
            if line.strip():
                yield line


def converse(conversation: Conversation, as_json: bool) -> None:
    for line in typed_lines():
        turn = Sample(line)
        try:
            with closing(conversation.stream(turn)) as steps:
                show(steps, turn, live=not as_json)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(json.dumps(asdict(turn)) if as_json else "", flush=True)


@script
def main() -> None:
    started = time.perf_counter()
    runs, flags = parse_flags(__doc__, Options, Sampling, DeviceSettings)
    options, sampling, hardware = fill(Options, flags), fill(Sampling, flags), fill(DeviceSettings, flags)
    if len(runs) != 1:
        raise UserError('give one run, and put the prompt in quotes: python sample.py RUN --prompt "some text"')
    if hardware.attention not in ("auto", "sdpa"):
        raise UserError(f"attention={hardware.attention} cannot read a cache: leave --attention out")
    texts = [] if options.is_conversation else read_prompts(options)
    model, tokenizer = load(runs[0], hardware.device, hardware.precision)
    if options.is_conversation:
        conversation = Conversation(model, tokenizer, sampling, options.system, hardware.compile, options.quantize)
        return converse(conversation, options.json)

    samples = [Sample(text) for text in texts for _ in range(options.num_samples)]
    if options.chat:
        chat = Chat(tokenizer)
        prompts = [prompt_tokens(chat, opening(options.system), sample.prompt) for sample in samples]
    else:
        prompts = [[tokenizer.eot, *tokenizer.encode(sample.prompt)] for sample in samples]

    # The first sample is shown as it comes, and the others when all are done.
    shown_prompts = ["" if options.chat else sample.prompt for sample in samples]
    if not options.json:
        print(shown_prompts[0], end="", flush=True)
    with decoder_for(model, tokenizer, prompts, sampling, hardware.compile, options.quantize) as decoder:
        times = show(stream_tokens(decoder, tokenizer, samples), samples[0], live=not options.json)
    for index, (prompt, sample) in enumerate(zip(shown_prompts, samples, strict=True)):
        if options.json:
            print(json.dumps(asdict(sample)))
        else:
            print(f"---\n{prompt}{sample.text}" if index else "")
    if times:
        report_speed(samples, started, times)


if __name__ == "__main__":
    main()
