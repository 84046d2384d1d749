"""The calls that a transformers Llama takes, on a real Llama and on its import's export."""

import copy

import pytest
import torch
import transformers
from helpers import VARIANTS, random_model, run, save_model
from test_convert import hugging_face
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, dynamic_module_utils

IDS = torch.randint(1, 256, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])
PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3], list(range(12))])


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.getbasetemp() / "modules"))
        yield folder


@pytest.fixture(scope="module")
def pair(folder, bpe):
    """A Llama, and the export that must behave as it does."""
    llama = hugging_face(folder / "llama", bpe, "Llama", bos_token_id=0, eos_token_id=0, pad_token_id=0).eval()
    run("convert", folder / "llama", "--out", folder / "run")
    run("convert", folder / "run", "--export", folder / "hf")
    ours = opened(folder / "hf")
    llama.generation_config = ours.generation_config
    return llama, ours


@pytest.fixture(scope="module", params=["pause", "split", "all"])
def paused(request, folder):
    model = random_model(**VARIANTS[request.param]).bfloat16().float()
    run("convert", save_model(model, folder / f"{request.param}_run"), "--export", folder / request.param)
    return model, opened(folder / request.param)


@pytest.mark.parametrize(
    "keys",
    [
        dict(attention_mask=LEFT),
        dict(attention_mask=LEFT.flip(1)),
        dict(attention_mask=LEFT, position_ids=(LEFT.cumsum(1) - 1).masked_fill(LEFT == 0, 1)),
        dict(attention_mask=LEFT.flip(1), position_ids=(LEFT.flip(1).cumsum(1) - 1) * LEFT.flip(1)),
        dict(position_ids=torch.arange(7, 19)[None]),
        dict(position_ids=PACKED, use_cache=False),
        dict(logits_to_keep=3),
        dict(logits_to_keep=torch.tensor([0, 5])),
    ],
)
def test_forward_gives_a_llamas_logits_and_hidden_states(pair, keys):
    real = keys.get("attention_mask", torch.ones_like(IDS)).bool()
    for embeds in (False, True):
        theirs, ours = (
            model(**given, **keys, output_hidden_states=True)
            for model in pair
            for given in [dict(inputs_embeds=model.get_input_embeddings()(IDS)) if embeds else dict(input_ids=IDS)]
        )
        kept = slice(None) if "logits_to_keep" in keys else real
        close(ours.logits[kept], theirs.logits[kept])
        close([x[real] for x in ours.hidden_states], [x[real] for x in theirs.hidden_states])


def test_the_loss_a_tuple_and_a_cache_by_its_older_name(pair):
    results = []
    for model in pair:
        loss, _, cache = model(IDS, labels=IDS.masked_fill(LEFT == 0, -100), num_items_in_batch=50, return_dict=False)
        results.append((loss, model(IDS[:, :3], past_key_values=cache).logits))
    close(*results)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(output_attentions=True), "output_attentions"),
        (dict(attention_mask=LEFT.roll(2, 1)), "gap"),
        (dict(attention_mask=torch.ones(2, 1, 12, 12)), "must have the shape"),
        (dict(position_ids=2 * torch.arange(12)[None]), "count up by one"),
        (dict(position_ids=PACKED, cache=DynamicCache()), "packed documents"),
        (dict(inputs_embeds=torch.zeros(2, 12, 32)), "exactly one"),
    ],
)
def test_what_the_model_cannot_do_is_refused(pair, keys, message):
    with pytest.raises(ValueError, match=message):
        pair[1](IDS, **keys)


MODES = {
    "greedy": {},
    "uncached": dict(use_cache=False),
    "sampled": dict(do_sample=True, temperature=0.7, top_p=0.9, num_return_sequences=2, repetition_penalty=1.3),
    "beams": dict(num_beams=3, num_return_sequences=2, no_repeat_ngram_size=2),
    "sampled beams": dict(num_beams=2, do_sample=True),
    "static": dict(cache_implementation="static"),
    "chunked": dict(prefill_chunk_size=4),
}


@pytest.mark.parametrize("keys", MODES.values(), ids=MODES)
def test_generate_gives_a_llamas_tokens(pair, keys):
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(model.generate(IDS, attention_mask=LEFT, max_new_tokens=6, **keys))
    assert torch.equal(*results)


def test_every_greedy_route_gives_the_tokens_of_the_uncached_pause_past_its_window(paused):
    model, theirs = paused
    expected = IDS[:1].repeat(1, 2)
    prompt, keys = expected, dict(max_length=40, eos_token_id=None)
    while expected.size(1) < 40:
        expected = torch.cat([expected, model(expected)[:, -1:].argmax(2)], dim=1)
    draft = copy.deepcopy(theirs)
    draft.model.norm.weight.data[:8] = 0
    routes = [dict(assistant_model=draft), dict(prompt_lookup_num_tokens=3), MODES["static"], MODES["chunked"]]
    for route in routes:
        assert torch.equal(theirs.generate(prompt, **keys, **route), expected)
    embeds = theirs.get_input_embeddings()(prompt)
    assert torch.equal(theirs.generate(inputs_embeds=embeds, **keys), expected[:, 24:])
    half = theirs.generate(
        prompt, **keys | dict(max_length=30), return_dict_in_generate=True, output_hidden_states=True
    )
    assert torch.equal(theirs.generate(half.sequences, cache=half.cache, **keys), expected)
    close(theirs.model.logits(half.hidden_states[0][-1]), model(prompt))


def test_packed_documents_and_checkpointed_gradients_of_the_pause(paused):
    model, theirs = paused[0], copy.deepcopy(paused[1]).train()
    close(theirs(IDS, position_ids=PACKED).logits[:1, 5:8], model(IDS[:1, 5:8]))
    expected = torch.autograd.grad(model(IDS[:, :-1], IDS[:, 1:]), list(model.parameters()))
    calls = []
    theirs.model.blocks[0].attn.register_forward_hook(lambda *_: calls.append(1))
    for reentrant in (False, True):
        theirs.activation_checkpointing_enable(dict(use_reentrant=reentrant))
        theirs.zero_grad()
        theirs(IDS, labels=IDS).loss.backward()
        close([p.grad for p in theirs.parameters()], list(expected))
    assert len(calls) == 4


def test_a_pipeline_with_stop_strings(pair, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "hf", trust_remote_code=True)
    keys = dict(max_new_tokens=8, do_sample=False, batch_size=2, stop_strings=["at"], tokenizer=tokenizer)
    ours = transformers.pipeline("text-generation", str(folder / "hf"), trust_remote_code=True, dtype=torch.float32)
    theirs = transformers.pipeline("text-generation", pair[0], tokenizer=tokenizer)
    assert ours(["a", "the cat sat"], **keys) == theirs(["a", "the cat sat"], **keys)


def trained_losses(model, folder):
    rows = [dict(input_ids=row, labels=row.masked_fill(mask == 0, -100)) for row, mask in zip(IDS, LEFT, strict=True)]
    keys = dict(max_steps=3, per_device_train_batch_size=1, gradient_accumulation_steps=2, learning_rate=0.01)
    keys |= dict(gradient_checkpointing=True, use_cpu=True, logging_steps=1, disable_tqdm=True)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **keys), train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:3]] + [trainer.evaluate(rows)["eval_loss"]]


def test_trainer_follows_a_llama_and_what_it_saves_opens_again(pair, folder, tmp_path):
    llama, ours = map(copy.deepcopy, pair)
    assert trained_losses(ours, tmp_path / "ours") == pytest.approx(trained_losses(llama, tmp_path / "llama"), abs=1e-3)
    ours.resize_token_embeddings(330, mean_resizing=False)
    ours.save_pretrained(tmp_path / "saved")
    AutoTokenizer.from_pretrained(folder / "hf", trust_remote_code=True).save_pretrained(tmp_path / "saved")
    run("convert", tmp_path / "saved", "--out", tmp_path / "back")
    close(opened(tmp_path / "saved")(IDS).logits, ours(IDS).logits)


def test_a_lora_trains_merges_and_reloads(paused, tmp_path):
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(copy.deepcopy(paused[1]), lora)
    losses = trained_losses(model, tmp_path)
    assert losses[-1] < losses[0] - 0.1
    model.save_pretrained(tmp_path / "lora")
    logits, tokens = model.eval()(IDS).logits, model.generate(input_ids=IDS, max_new_tokens=4)
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(paused[1]), tmp_path / "lora").merge_and_unload()
    close(merged(IDS).logits, logits)
    assert torch.equal(merged.generate(IDS, max_new_tokens=4), tokens)
