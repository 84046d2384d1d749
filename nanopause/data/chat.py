"""Conversations into tokens, through the tokenizer's chat template, and which of those tokens are the assistant's."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nanopause.data.tokenizer import Tokenizer
from nanopause.data.tokenizer_json import MARK
from nanopause.errors import UserError, first_line, require

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
TYPED = f"{MARK}0"  # stands before a control token's name inside a message, while the template runs
ANSWER = f"{MARK}1"  # stands in for what the assistant says


class BadConversation(UserError, ValueError):
    """The messages are malformed, or the template refuses them."""


class Transcript(NamedTuple):
    ids: np.ndarray
    written: np.ndarray  # whether each is the assistant's, as its end-of-turn token is
    lossy: bool  # the ids do not spell the words


def refuse(message: str) -> NoReturn:
    raise BadConversation(f"the chat template refuses it ({message}): mend it")


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def shared_start(one: str, other: str) -> str:
    while not other.startswith(one):
        one = one[: min(len(one) - 1, len(other))]
    return one


def compile_template(source: str) -> Any:
    """With the settings that transformers runs templates under. They are strangers' code, hence the sandbox."""
    environment = require("jinja2.sandbox", "hf").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    source = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", source)  # a tag that writes nothing
    try:
        return environment.from_string(source, globals=dict(raise_exception=refuse))
    except require("jinja2", "hf").TemplateError as error:
        raise UserError(f"the tokenizer's chat template is not valid Jinja ({first_line(error)}): mend it") from None


def checked_message(message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise BadConversation(f'each message needs a "role" among {", ".join(ROLES)}: mend it')
    message = {key: value for key, value in message.items() if value is not None}  # Parquet fills gaps with nulls
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str):
        raise BadConversation(f'a message of the {message["role"]} has no text as its "content": mend it')
    return message | {"content": content}


def checked_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise BadConversation('"messages" is not a list of {"role": ..., "content": ...}: mend it')
    return [checked_message(message) for message in messages]


class Chat:
    """A tokenizer's template, ready to run. Only the template writes control tokens: what a message says stays text."""

    def __init__(self, tokenizer: Tokenizer, today: datetime | None = None) -> None:
        if not tokenizer.chat_template or not tokenizer.library:
            raise UserError(
                f"the tokenizer {tokenizer.spec['name']} has no chat template: use an instruct model's, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or a folder with a chat_template.jinja beside its tokenizer.json"
            )
        self.tokenizer, self.library = tokenizer, tokenizer.library
        self.template = compile_template(tokenizer.chat_template)
        self.variables = tokenizer.spec["named_tokens"] | dict(strftime_now=(today or datetime.now()).strftime)
        names = "|".join(map(re.escape, sorted(self.library.controls, key=len, reverse=True)))
        self.control = re.compile(names)
        self.typed_or_control = re.compile(f"{TYPED}({names})?|({names})")
        self.marked_control = re.compile(f"{MARK}(?:{names})")

    def protected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.protected(key): self.protected(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protected(item) for item in value]
        return self.control.sub(TYPED + r"\g<0>", value) if isinstance(value, str) else value

    def render(self, messages: list[Message], generation_prompt: bool = False, tools: Any = None) -> str:
        """The template's text, with its control tokens under the names that the tokenizer knows them by."""
        given = self.protected(dict(messages=messages, tools=tools, documents=None))
        try:
            text = self.template.render(**given, add_generation_prompt=generation_prompt, **self.variables)
            text.encode()
        except BadConversation:
            raise
        except UnicodeEncodeError:
            raise BadConversation("a message holds half of a surrogate pair: mend it") from None
        except Exception as error:  # whatever the template's expressions raise
            refuse(first_line(error))
        return self.typed_or_control.sub(lambda match: MARK + match[2] if match[2] else match[1] or "", text)

    def tokens(self, messages: list[Message], generation_prompt: bool = False) -> list[int]:
        """Exactly the template's tokens. The generation prompt opens the assistant's next turn."""
        return self.library.inner.encode(self.render(checked_messages(messages), generation_prompt)).ids

    @cached_property
    def opening(self) -> str:
        """The generation prompt. All that follows it in a turn is the assistant's to write."""
        question = [dict(role="user", content="?")]
        prompt = self.render(question, generation_prompt=True)
        return prompt[len(shared_start(prompt, self.render(question))) :]

    @cached_property
    def ending(self) -> str:
        """What the template writes after a last answer."""
        text = self.render([dict(role="user", content="?"), dict(role="assistant", content=ANSWER)])
        return text.partition(ANSWER)[2]

    def before_answer(self, frame: str) -> str:
        """The part of the text before an answer that the assistant is given."""
        head, opening, _ = frame.rpartition(self.opening) if self.opening else ("", "", "")
        return head + opening if opening else frame.rstrip(" ")

    def end_of_turn(self, frame: str) -> str:
        """The part of the text after an answer that the assistant writes: up to the first control token."""
        if control := self.marked_control.search(frame):
            end = frame[: control.end()]
            if end.lstrip() == control[0] or self.ending.startswith(end):
                return end
        return shared_start(frame, self.ending)

    def answers(self, text: str, messages: list[Message], tools: Any) -> list[tuple[int, int]]:
        """Where in `text` the assistant writes.

        Few templates say, and many trim or rewrite an answer. So the conversation is rendered again without its
        answers. The frames that remain are found in the text, and the assistant's part is what lies between them.
        """
        hollow = [dict(role="assistant", content=ANSWER) if m["role"] == "assistant" else m for m in messages]
        *frames, last = self.render(hollow, tools=tools).split(ANSWER)
        given = [self.before_answer(frame) for frame in frames]
        if not given or not text.startswith(given[0]) or not text.endswith(last):
            refuse("the assistant's words cannot be told from the rest")
        spans, start = [], len(given[0])
        for frame in given[1:]:
            end = text.find(frame, start)
            if end < 0:
                refuse("the assistant's words cannot be told from the rest")
            spans.append((start, end + len(self.end_of_turn(frame))))
            start = end + len(frame)
        return [*spans, (start, len(text) - len(last) + len(self.end_of_turn(last)))]

    def training_tokens(self, messages: list[Message], tools: Any = None) -> Transcript:
        """From messages that have been checked."""
        text = self.render(messages, tools=tools)
        encoding = self.library.inner.encode(text)
        ids, (begins, ends) = np.array(encoding.ids, np.uint32), np.array(encoding.offsets).T
        control = np.isin(ids, list(self.library.controls.values()))
        written = np.zeros(len(ids), bool)
        for start, end in self.answers(text, messages, tools):
            # A word takes in the space before it. Some control tokens take in the space after them.
            written |= np.where(control, begins >= start, ends > start) & (begins < end)
        spelt, words = self.tokenizer.decode(ids.tolist()), self.marked_control.sub("", text)
        return Transcript(ids, written, lossy="".join(spelt.split()) != "".join(words.split()))
