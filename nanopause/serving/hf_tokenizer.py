"""Any of our tokenizers as a tokenizer.json that gives the same ids."""

from typing import Any

from tokenizers import Regex, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as HfTokenizer

from nanopause.data.tokenizer import Tokenizer
from nanopause.data.tokenizer_json import BYTE_OF
from nanopause.errors import UserError

END_OF_TEXT = "<|endoftext|>"
PROBE = "It's 1234567 o'CLOCK  \n\n\tnaïve 世界 🙂 <|endoftext|> x  \r\n  "


def byte_level(tokenizer: Tokenizer) -> HfTokenizer:
    """Bytes, or a tiktoken encoding: there any two tokens merge if they spell a third, the lowest id first."""
    character = {byte: character for character, byte in BYTE_OF.items()}
    spelt = (
        "".join(character[b] for b in piece) if piece else f"<|unused_{i}|>" for i, piece in enumerate(tokenizer.pieces)
    )
    vocab = {END_OF_TEXT if i == tokenizer.eot else token: i for i, token in enumerate(spelt)}
    splits = (
        (token[:at], token[at:]) for token, i in vocab.items() if tokenizer.pieces[i] for at in range(1, len(token))
    )
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    pattern = tokenizer.spec.get("pattern")
    result = HfTokenizer(models.BPE(vocab, merges, ignore_merges=bool(pattern)))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:  # in Oniguruma's dialect, where {1,3}+ would repeat and $ would match at every line's end
        steps.insert(0, pre_tokenizers.Split(Regex(pattern.replace("}+", "}").replace("$", r"\z")), "isolated"))
    result.pre_tokenizer, result.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return result


def by_character(tokenizer: Tokenizer) -> HfTokenizer:
    tokens = [*tokenizer.spec["characters"], END_OF_TEXT, *(f"<0x{byte:02X}>" for byte in range(256))]
    result = HfTokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    result.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return result


def to_hugging_face(tokenizer: Tokenizer) -> HfTokenizer:
    """It puts end-of-text before every text, as training did."""
    if tokenizer.spec["kind"] == "hf":
        result = HfTokenizer.from_buffer(tokenizer.files["tokenizer.json"])
        result.no_padding()
        result.no_truncation()
    else:
        result = by_character(tokenizer) if tokenizer.spec["kind"] == "characters" else byte_level(tokenizer)
    eot = result.id_to_token(tokenizer.eot)
    result.add_special_tokens([eot])
    template: dict[str, Any] = dict(
        single=[eot, "$A"], pair=[eot, "$A", eot, "$B"], special_tokens=[(eot, tokenizer.eot)]
    )
    result.post_processor = processors.TemplateProcessing(**template)
    result.encode_special_tokens = True
    if result.encode(PROBE).ids != [tokenizer.eot, *tokenizer.encode(PROBE)]:
        raise UserError(f"the tokenizer {tokenizer.spec['name']} has no exact form as a tokenizer.json")
    return result
