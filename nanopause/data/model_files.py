"""What a published model's files say of its tokenizer: end-of-text, the stop tokens and the chat template."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanopause.data.hub import NoAnswer, NotOnHub, download
from nanopause.errors import UserError, first_line, require, say

TEMPLATE = "chat_template.jinja"
SETTINGS = ("config.json", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
BESIDE = (TEMPLATE, "chat_template.json", *SETTINGS)  # a tokenizer.json; any of them may be missing
END_TOKENS = ("<|endoftext|>", "<eot>", "<|end_of_text|>", "</s>", "<eos>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>")


def download_tokenizer(repo: str) -> Path:
    """The tokenizer.json of a model on the Hub, with the files that belong beside it."""
    path = download(repo, "tokenizer.json")
    try:
        for name in BESIDE:
            with suppress(NotOnHub):
                download(repo, name, revision=path.parent.name)  # the cache names the folder by its commit
    except NoAnswer:
        say(f"the Hub is out of reach: the tokenizer {repo} is as the cache has it")
    return path


def read_beside(path: Path, name: str) -> str:
    """A tokenizer file under another name is no model's, and its neighbours say nothing about it."""
    file = path.with_name(name)
    if path.name != "tokenizer.json" or not file.is_file():
        return ""
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8: save it so") from None


def settings_beside(path: Path, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(read_beside(path, name) or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path.with_name(name)} is damaged ({first_line(error)}): copy it again") from None


def named_tokens(path: Path) -> dict[str, str]:
    """bos_token, eos_token and the like, which a chat template uses by those names."""
    settings = settings_beside(path, "special_tokens_map.json") | settings_beside(path, "tokenizer_config.json")
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: name for key, name in tokens.items() if key.endswith("_token") and isinstance(name, str)}


def chat_template(path: Path) -> str:
    if template := read_beside(path, TEMPLATE):
        return template
    settings = settings_beside(path, "chat_template.json") | settings_beside(path, "tokenizer_config.json")
    found = settings.get("chat_template") or ""
    if isinstance(found, list):  # one for each use
        return {entry["name"]: entry["template"] for entry in found}.get("default", "")
    return found


def stop_ids(path: Path, inner: Any) -> list[int]:
    settings = settings_beside(path, "config.json") | settings_beside(path, "generation_config.json")
    listed = settings.get("eos_token_id")
    ids = listed if isinstance(listed, list) else [listed]
    ids.append(inner.token_to_id(named_tokens(path).get("eos_token", "")))
    return sorted({i for i in ids if isinstance(i, int) and i >= 0 and inner.id_to_token(i) is not None})


def end_of_text(path: Path, inner: Any, eot: str | None) -> int:
    # A model that puts a token of its own before every text, as Llama does, has that token open its documents.
    marked = inner.encode("a")
    opener = marked.tokens[:1] if marked.special_tokens_mask[:1] == [1] else []
    special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    usual = [*opener, "<|begin_of_text|>", *END_TOKENS, named_tokens(path).get("eos_token", "")]
    usual.sort(key=lambda name: name not in special)  # Gemma's "</s>" is only an HTML tag
    for name in [eot] if eot else usual:
        if inner.token_to_id(name) is not None:
            return inner.token_to_id(name)
    raise UserError(f"{path} has no end-of-text token {eot or 'of a usual name'}: name one of its tokens with --eot")


def read_model_files(path: Path, eot: str | None) -> tuple[dict[str, bytes], dict[str, Any]]:
    """From a tokenizer.json and its neighbours: the files to keep, and the entries of our spec."""
    tokenizers, content = require("tokenizers", "hf"), path.read_bytes()
    try:
        content = content.decode("utf-8-sig").encode()
        inner = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path} is not a UTF-8 tokenizer.json ({first_line(error)})") from None
    inner.no_padding()
    inner.no_truncation()
    files = {"tokenizer.json": content}
    if template := chat_template(path):
        files[TEMPLATE] = template.encode()
    return files, dict(eot=end_of_text(path, inner, eot), stops=stop_ids(path, inner), named_tokens=named_tokens(path))
