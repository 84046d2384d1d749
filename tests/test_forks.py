"""Forks, made by editing a copy of the clone and run as a user would run them."""

import ast
import json
import re
import shlex
import shutil
import subprocess

import pytest
import torch
from forks import BROKEN, FFN, HEAD, SOUND, in_model
from helpers import ROOT, assert_same_run, spawn, tensors, untimed
from safetensors.torch import load_file, save_file

from nanopause import source

ONE_STEP = "--max_minutes=1e-9"

# The log-probabilities of one text from the full forward, the loss, the quick decode step and the export.
COMPUTE = """
import json, sys, torch
from transformers import AutoModelForCausalLM
from nanopause.decode import decoder
from sample import generate, load
decoder.WORTH_PACKING = 0
compile = torch.compile
torch.compile = lambda f, **keys: compile(f, backend="eager", fullgraph=True, dynamic=False)
model, tokenizer = load("run")
sample = generate(model, tokenizer, ["the", "a"], max_new_tokens=9, compile=True)[0]
tokens = torch.tensor([[tokenizer.eot, *b"the", *sample.tokens]])
theirs = AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True, dtype=torch.float32)
both = model(tokens), theirs(tokens).logits
full, exported = (x[0].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0] for x in both)
loss = model(tokens[:, :-1], tokens[:, 1:]).item()
print(json.dumps([full.tolist(), exported.tolist(), sample.logprobs, loss]))
"""


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        server = spawn("tests/warm.py", stdin=subprocess.PIPE)
    yield server
    server.communicate()


class Clone:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        for name in ("nanopause", "config"):
            shutil.copytree(ROOT / name, folder / name)
        for path in ROOT.glob("*.py"):
            shutil.copy(path, folder)

    def edit(self, edits):
        for name, pairs in edits.items():
            path = self.folder / name
            path.parent.mkdir(exist_ok=True)
            text = path.read_text("utf-8") if path.exists() else ""
            for old, new in pairs:
                assert old in text, old
                text = text.replace(old, new) if old else text + new
            path.write_text(text, "utf-8")

    def run(self, *command, status=0):
        """Its standard output and standard error."""
        output = self.folder / "output"
        print(json.dumps([str(self.folder), list(map(str, command)), str(output)]), file=self.server.stdin, flush=True)
        found = int(self.server.stdout.readline())
        out, err = (output.with_suffix(suffix).read_text("utf-8") for suffix in (".1", ".2"))
        assert found == status, out + err
        return out, err


@pytest.fixture
def clone(tmp_path, warm):
    return Clone(tmp_path, warm)


@pytest.mark.parametrize("name", SOUND)
def test_a_fork_trains_resumes_samples_and_exports(clone, trained, flags, name):
    clone.edit(SOUND[name])
    run, straight = clone.folder / "run", clone.folder / "straight"
    clone.run("train.py", *flags, f"--out={straight}", "--save_at=3")
    shutil.copytree(straight, run, ignore=shutil.ignore_patterns("step_000009", "step_000012"))
    clone.run("train.py", *flags, f"--out={run}")  # from before the switch
    assert_same_run(run, straight)
    assert abs(untimed(run)[-1]["val_loss"] - untimed(trained)[-1]["val_loss"]) > 1e-3

    clone.run("convert.py", run, "--export=export")
    (clone.folder / "compute.py").write_text(COMPUTE)
    full, exported, decoded, loss = json.loads(clone.run("compute.py")[0])
    assert decoded == pytest.approx(full[3:], abs=2e-3) and loss == pytest.approx(-sum(full) / len(full), abs=1e-5)
    assert exported == pytest.approx(full, abs=0.05)  # its weights are bf16


def test_a_forks_flops_are_its_own(clone, trained, flags):
    clone.edit(SOUND["relu squared"])
    clone.run("train.py", *flags, "--out=run", ONE_STEP)
    gates = 6 * 3 * 32 * 64 * 192  # three layers' third matrix, for a step's tokens
    assert untimed(clone.folder / "run")[0]["flops"] == untimed(trained)[0]["flops"] - gates


def test_the_source_is_the_one_that_the_twins_mirror():
    """After an edit to the model this fails, and the twins step aside. See the comment on STOCK."""
    assert source.mirrored_digest() == source.STOCK


def test_a_plain_import_has_one_structure_in_every_python(monkeypatch):
    """Exports store digests of it."""
    monkeypatch.setattr(ast.Import, "_fields", ("names", "is_lazy"))  # as from Python 3.15
    plain, lazy = (ast.parse("import a").body[0] for _ in range(2))
    plain.is_lazy, lazy.is_lazy = 0, 1
    assert source.structure(plain) == ("Import", [("names", [("alias", [("name", "a")])])]) != source.structure(lazy)


def test_an_edit_that_changes_the_function_is_refused_with_a_way_that_works(clone, trained, flags):
    run = shutil.copytree(trained, clone.folder / "my run", ignore=shutil.ignore_patterns("step_000012"))
    expected, _ = clone.run("sample.py", run, "--max_new_tokens=8")
    clone.edit(in_model((HEAD, f"return 30 * torch.tanh(({HEAD[7:]}) / 30)")))  # slight on so young a model
    for command in (["train.py", *flags, f"--out={run}"], ["eval.py", run], ["sample.py", run]):
        message = clone.run(*command, status=2)[1].splitlines()[-1]
        assert "changed since, in model.py." in message
    assert clone.run(*shlex.split(message.split("`")[1])[1:], "--max_new_tokens=8")[0] == expected
    clone.run(*run.glob("code/*/train.py"), *flags, f"--out={run}")
    assert_same_run(run, trained)

    clone.edit(SOUND["output gate"])
    assert "changed since, in model.py." in clone.run("sample.py", run, status=2)[1]
    _, err = clone.run("train.py", *flags, f"--init_from={run}", "--out=new", ONE_STEP)
    assert "warning" in err and "model.py" in err and "blocks.0.attn.g.weight" in tensors(clone.folder / "new")


@pytest.mark.parametrize(
    "edit",
    [
        in_model(("min(self.window, self.context)", "min(self.window + 1, self.context)")),
        {"train_kernels.py": [("torch.maximum(document_start,", "torch.maximum(0 * document_start,")]},
    ],
    ids=["window", "documents"],
)
def test_the_probe_sees_an_edit_to_the_mask(clone, trained, edit):
    clone.edit(edit)
    assert f"changed since, in {next(iter(edit))}." in clone.run("eval.py", trained, status=2)[1]


def test_a_refactor_goes_on_and_edited_weights_and_format_1_still_open(clone, trained, flags):
    run = shutil.copytree(trained, clone.folder / "run", ignore=shutil.ignore_patterns("step_000012"))
    clone.edit(in_model((FFN, "gate = self.gate(x)  # the same\n        return self.down(F.silu(gate) * self.up(x))")))
    assert "the code differs from what it trained with, in model.py" in clone.run("train.py", *flags, "--out=run")[1]
    assert_same_run(run, trained)
    assert len(list(run.glob("code/*"))) == 2

    weights = load_file(run / "step_000009/model.safetensors")
    save_file(weights | {"norm.weight": torch.zeros(32)}, run / "step_000009/model.safetensors")
    assert json.loads(clone.run("eval.py", run / "step_000009", "--json")[0])["loss"] == pytest.approx(5.549, abs=1e-3)
    assert "format 1" in clone.run("sample.py", ROOT / "tests/format_1/run", "--max_new_tokens=1")[1]


def test_bench_fork_passes_the_stock_model(clone):
    rows = [json.loads(line) for line in clone.run("bench.py", "fork", "config/split.py", "--json")[0].splitlines()]
    assert [row["property"] for row in rows] == list(BROKEN) and all(row["result"][:2] == "ok" for row in rows)
    assert "100% of the products; the fused decode block" in rows[-1]["result"]


@pytest.mark.parametrize("name", BROKEN)
def test_bench_fork_names_the_property_that_is_broken(clone, name):
    clone.edit(BROKEN[name])
    # Only the check in question runs, which keeps this quick.
    clone.edit({"nanopause/benchmarks/fork.py": [("in checks.items():", f"in [({name!r}, checks[{name!r}])]:")]})
    assert clone.run("bench.py", "fork", status=1)[0].startswith(f"{name}  FAILED: ")


def test_a_fork_that_the_cache_cannot_follow_is_not_sampled_wrongly(clone, flags):
    clone.edit(BROKEN["no position sees another document"])
    clone.run("train.py", *flags, "--out=run", ONE_STEP)
    assert "bench.py fork" in clone.run("sample.py", "run", status=2)[1]


def test_the_manuals_worked_fork_runs_from_the_edit_to_the_verdict(clone, flags):
    page = (ROOT / "docs/forking.md").read_text("utf-8")
    subprocess.run(
        ["git", "apply"], input=page.split("```diff\n")[1].split("```")[0], text=True, cwd=clone.folder, check=True
    )
    (command,) = re.findall(r"(?m)^python (compare\.py .*--arm .*)", page.replace("\\\n", ""))
    out, _ = clone.run(*shlex.split(command), *flags, "--steps=2", "--warmup_steps=1", "--seeds=0")
    assert "| capped " in out and "logit_cap" in out
