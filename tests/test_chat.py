"""Talking to an imported instruct model, and handing it on."""

import json
import shlex

import pytest
import torch
from helpers import ROOT, prose, refusal, run, run_json, tensors, write_jsonl
from test_convert import hugging_face
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from nanopause.decode import Sampling
from nanopause.decode.chat import Conversation
from nanopause.runs.log import read_log
from sample import Sample, load

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
GREEDY = ["--chat", "--temperature=0", "--max_new_tokens=6"]


@pytest.fixture(scope="module")
def instruct(tmp_path_factory, bpe):
    """The folder, transformers' model and its tokenizer."""
    folder = tmp_path_factory.mktemp("instruct")
    model = hugging_face(
        folder / "hf", bpe, "Llama", vocab_size=303, max_position_embeddings=256, eos_token_id=[301, 302]
    )
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.add_special_tokens(["<begin>", "<end>", "<call>"])
    tokenizer.save(str(folder / "hf/tokenizer.json"))
    settings = dict(bos_token="<begin>", eos_token="<end>", chat_template=TEMPLATE)
    (folder / "hf/tokenizer_config.json").write_text(json.dumps(settings | dict(tokenizer_class="TokenizersBackend")))
    run("convert", folder / "hf", "--out", folder / "run")
    return folder, model, AutoTokenizer.from_pretrained(folder / "hf")


def their_answer(instruct, messages):
    _, model, tokenizer = instruct
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.size(1) :].tolist()


def test_each_turn_and_a_single_answer_are_transformers_greedy_tokens(instruct):
    folder, messages = instruct[0] / "run", [dict(role="system", content="Be brief.")]
    turns = run_json("sample", folder, *GREEDY, "--system=Be brief.", stdin=b"\xef\xbb\xbfthe cat\r\n\r\na mat\ndog")
    assert [turn["prompt"] for turn in turns] == ["the cat", "a mat", "dog"]
    for turn in turns:
        messages.append(dict(role="user", content=turn["prompt"]))
        assert turn["tokens"] == their_answer(instruct, messages)
        messages.append(dict(role="assistant", content=turn["text"]))
    assert run("sample", folder, *GREEDY, "--system=Be brief.", "--prompt=the cat") == turns[0]["text"] + "\n"
    for sample in run_json("sample", folder, *GREEDY, "--prompt=a", "--prompt=the dog ran far"):
        assert sample["tokens"] == their_answer(instruct, [dict(role="user", content=sample["prompt"])])


def test_a_turn_computes_only_what_is_new_and_survives_an_interruption(instruct):
    model, tokenizer = load(instruct[0] / "run", "cpu")
    fed, interrupt_at = [], []

    def count(module, inputs):
        fed.append(inputs[0].size(2))
        if len(fed) in interrupt_at:
            raise KeyboardInterrupt

    model.blocks[1].register_forward_pre_hook(count)
    conversation = Conversation(model, tokenizer, Sampling(6, temperature=0))
    conversation.ask(" ".join(prose(4)))
    first_turn = sum(fed)
    conversation.ask("a")
    assert sum(fed) - first_turn < first_turn / 2

    interrupt_at.append(len(fed) + 3)
    with pytest.raises(KeyboardInterrupt):
        list(conversation.stream(Sample("the cat")))
    assert conversation.ask("mat").tokens == their_answer(instruct, conversation.messages[:-1])


def test_the_export_has_the_template_and_the_stops(instruct, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    run("convert", instruct[0] / "run", "--export", tmp_path / "hf")
    exported, messages = (
        AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True),
        [dict(role="user", content="a cat")],
    )
    assert exported.apply_chat_template(messages).input_ids == instruct[2].apply_chat_template(messages).input_ids
    assert json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"] == [0, 301, 302]
    run("convert", tmp_path / "hf", "--out", tmp_path / "back")
    assert run_json("sample", tmp_path / "back", *GREEDY, "--prompt=a cat")[0]["tokens"] == their_answer(
        instruct, messages
    )


def test_a_chat_that_cannot_be_is_refused(trained):
    assert "no chat template" in refusal("sample", trained, "--chat")
    assert "add --chat" in refusal("sample", trained, "--system=Be brief.")
    assert "--num_samples" in refusal("sample", trained, "--chat", "--num_samples=2")


def test_the_manuals_recipe(instruct, tmp_path, monkeypatch):
    recipe = (ROOT / "docs/chat.md").read_text().split("```sh\n")[2].split("```")[0]
    recipe = recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(instruct[0] / "hf"))
    monkeypatch.chdir(tmp_path)
    chats = [[dict(role="user", content=text), dict(role="assistant", content="the cat sat")] for text in prose(300)]
    write_jsonl(tmp_path / "chats.jsonl", [dict(messages=messages) for messages in chats])
    for line in recipe.replace("config/", f"{ROOT}/config/").splitlines():
        _, script, *words = shlex.split(line)
        run(script.removesuffix(".py"), *words)
    pause, control = read_log(tmp_path / "out/chat_pause"), read_log(tmp_path / "out/chat_control")
    assert pause[0]["free_pause"] and not control[-1]["free_pause"]
    assert pause[0]["loss"] == pytest.approx(control[0]["loss"], abs=1e-5) and pause[-1]["loss"] < pause[0]["loss"]
    assert (tmp_path / "my-chat-model/chat_template.jinja").read_text() == TEMPLATE
    run("convert", "my-chat-model", "--out", "back")
    torch.testing.assert_close(tensors("back"), tensors("out/chat_pause"), rtol=0, atol=0)
    assert json.loads((tmp_path / "my-chat-model/config.json").read_text())["dtype"] == "float32"
