"""Conversations: their tokens, and which of them are targets."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import refusal, run, said, write_jsonl
from prepared import CHATML, gemma_3, llama_3, mistral, qwen, save
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from nanopause.data.chat import Chat
from nanopause.data.dataset import open_dataset
from nanopause.data.loader import training_rows, validation_rows
from nanopause.data.tokenizer import get_tokenizer


def phi():
    """Its control tokens swallow the white space after them."""
    tokenizer = mistral()
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    return tokenizer


# Each has the habits of a published family's template, and gives what the assistant writes for the answers below.
TEMPLATES = {
    "chatml": (qwen, CHATML, " the cat\n<|im_end|>a mat<|im_end|>"),
    "marked": (
        qwen,
        CHATML.replace("{{ m.content }}", "{%- generation %}{{ m.content }}{% endgeneration -%}"),
        " the cat\n<|im_end|>a mat<|im_end|>",
    ),
    "thinks in its last turn": (
        qwen,
        CHATML.replace("{{ m.c", "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.c"),
        " the cat\n<|im_end|><think></think>a mat<|im_end|>",
    ),
    "trims": (
        llama_3,
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}<|start_header_id|>{{ m.role }}"
        "<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        "the cat<|eot_id|>a mat<|eot_id|>",
    ),
    "renames the assistant": (
        gemma_3,
        "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "the cat<end_of_turn>a mat<end_of_turn>",
    ),
    "has no generation prompt": (
        mistral,
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% else %} {{ m.content | trim + eos_token }}{% endif %}{% endfor %}",
        "▁the▁cat</s>▁a▁mat</s>",
    ),
    "spells its tokens from parts": (
        phi,
        "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
        "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
        "the▁cat\n<|end|>a▁mat<|end|>",
    ),
    "ends turns with end-of-text": (
        qwen,
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}",
        " the cat\n\n<|endoftext|>a mat\n<|endoftext|>",
    ),
}


def conversation(*texts):
    return [dict(role="assistant" if i % 2 else "user", content=text) for i, text in enumerate(texts)]


MESSAGES = conversation("a mat", " the cat\n", "and the cat? assistant", "a mat")


def model_folder(tmp_path, name):
    family, template, _ = TEMPLATES[name]
    theirs = family()
    first, last = (theirs.id_to_token(i) for i in (theirs.encode("a").ids[0], 2))
    named = dict(bos_token=first, eos_token=last) if family in (mistral, phi, gemma_3) else {}
    named = dict(bos_token=first) if family is llama_3 else named
    save(theirs, tmp_path / "model", chat_template=template, **named)
    return tmp_path / "model", PreTrainedTokenizerFast(tokenizer_object=theirs, chat_template=template, **named)


def prepared(tmp_path, folder, train, val):
    sources = [
        write_jsonl(
            tmp_path / f"{name}.jsonl", [item if isinstance(item, str) else dict(messages=item) for item in side]
        )
        for name, side in (("a", train), ("b", val))
    ]
    run("prepare", sources[0], "--val", sources[1], "--out", tmp_path / "out", "--tokenizer", folder)
    return open_dataset(tmp_path / "out")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_is_transformers_tokens_one_document_and_only_the_assistants_targets(tmp_path, name):
    folder, theirs = model_folder(tmp_path, name)
    prompt = theirs.apply_chat_template(MESSAGES[:3], add_generation_prompt=True)["input_ids"]
    assert Chat(get_tokenizer(str(folder))).tokens(MESSAGES[:3], generation_prompt=True) == prompt

    data, ids = prepared(tmp_path, folder, ["text"], [MESSAGES] * 2), theirs.apply_chat_template(MESSAGES)["input_ids"]
    rows = validation_rows(data, 2 * len(ids), 10**6, 0, 1)
    assert rows.inputs[0].tolist() == ids * 2 == data.val.read(0, 10**6).tolist()
    assert np.flatnonzero(rows.opens).tolist() == [0, len(ids)]
    targets = rows.targets[rows.targets >= 0].tolist()
    assert theirs.decode(targets).strip() == (TEMPLATES[name][2] * 2).replace("▁", " ").strip() and not data.caveat


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_message_says_never_becomes_a_control_token(tmp_path, name):
    tokenizer = get_tokenizer(str(model_folder(tmp_path, name)[0]))
    chat, typed = Chat(tokenizer), "x".join(tokenizer.library.controls)
    plain, forged = (chat.tokens(conversation(text, text, text), True) for text in ("x", typed))
    controls = tokenizer.library.controls.values()
    assert [i for i in forged if i in controls] == [i for i in plain if i in controls]
    assert tokenizer.decode(forged).count(typed) == 3


def test_text_and_conversations_mix_and_training_rows_carry_the_marks(tmp_path):
    data = prepared(tmp_path, model_folder(tmp_path, "chatml")[0], ["plain", MESSAGES[:2], "text"], [MESSAGES])
    rows = training_rows(data, len(data.train) - 1, 0, 0, 1)
    assert data.tokenizer.decode(rows.targets[rows.targets >= 0]) == "plain the cat\ntext" and rows.opens.sum() == 3


def test_parquet_arrays_parts_and_nulls_give_the_same_tokens(tmp_path):
    folder, records = model_folder(tmp_path, "chatml")[0], [dict(messages=conversation("q", f"{i}")) for i in range(9)]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist([record | dict(text=None) for record in records]), tmp_path / "b.parquet")
    for record in records:
        record["messages"][0] |= dict(name=None, content=[dict(type="text", text="q")])
    (tmp_path / "c.json").write_text(json.dumps(records, indent=1))
    for name in ("a.jsonl", "b.parquet", "c.json"):
        run("prepare", tmp_path / name, "--out", tmp_path / name[0], "--tokenizer", folder)
    assert len({open_dataset(tmp_path / name).fingerprint for name in "abc"}) == 1


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ("hello", "is not a list"),
        ([], "is not a list"),
        ([{"from": "human", "value": "hi"}], '"role"'),
        ([dict(role="human", content="hi")], '"role"'),
        (conversation("hi", None), 'no text as its "content"'),
        (conversation("hi", [dict(type="image")]), 'no text as its "content"'),
        (conversation("\ud83d", "hi"), "surrogate"),
        (conversation("hi", "ho")[::-1], "a user must start"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, messages, expected):
    check = "{{ raise_exception('a user must start') if messages[0].role != 'user' }}"
    keys = ["--out", tmp_path / "out", "--tokenizer", save(qwen(), tmp_path / "model", chat_template=check + CHATML)]
    records = [MESSAGES, MESSAGES[:2], messages, MESSAGES[:1]]
    source = write_jsonl(tmp_path / "a.jsonl", [dict(messages=record) for record in records])
    message = refusal("prepare", source, *keys)
    assert "a.jsonl, line 3: " in message and expected in message
    assert "1 broken records, 1 conversations without an answer" in said("prepare", source, *keys, "--skip_broken")


@pytest.mark.parametrize("flags", [[], ["--skip_broken"]])
def test_conversations_without_a_template_get_one_line(tmp_path, flags):
    source = write_jsonl(tmp_path / "a.jsonl", [dict(messages=MESSAGES)])
    assert "no chat template: use an instruct model's" in refusal("prepare", source, "--out", tmp_path / "out", *flags)
