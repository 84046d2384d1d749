"""A conversation with a model, through its chat template. The cache is kept, so a turn computes only what is new."""

from collections.abc import Generator

from nanopause.data.chat import Chat, Message
from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.decoder import Decoder
from nanopause.decode.generation import Sample, stream_tokens
from nanopause.decode.sampling import Sampling
from nanopause.model import GPT


def opening(system: str | None) -> list[Message]:
    """Without a system message, a template may write one of its own."""
    return [] if system is None else [dict(role="system", content=system)]


def prompt_tokens(chat: Chat, history: list[Message], question: str) -> list[int]:
    return chat.tokens([*history, dict(role="user", content=question)], generation_prompt=True)


class Conversation:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        sampling: Sampling,
        system: str | None = None,
        fast: bool | None = None,
        quantize: str | None = None,
    ) -> None:
        self.tokenizer, self.chat, self.messages = tokenizer, Chat(tokenizer), opening(system)
        self.decoder = Decoder(model, tokenizer, 1, sampling.max_new_tokens, sampling, fast, quantize)

    def stream(self, turn: Sample) -> Generator[None, None, None]:
        """Answer `turn.prompt` into `turn`, pausing after each token. An answer that is cut short stays as it is."""
        tokens = prompt_tokens(self.chat, self.messages, turn.prompt)
        try:
            self.decoder.extend(tokens)
            yield from stream_tokens(self.decoder, self.tokenizer, [turn])
        except KeyboardInterrupt:  # perhaps with only some layers of the cache written
            self.decoder.fed = []
            raise
        finally:
            answer = self.tokenizer.decode(turn.tokens)
            self.messages += [dict(role="user", content=turn.prompt), dict(role="assistant", content=answer)]

    def ask(self, question: str) -> Sample:
        turn = Sample(question)
        for _ in self.stream(turn):
            pass
        return turn
