"""An export of an edited model.py. A fork is a copy of the project, so it runs in a process of its own."""

import json
import os
import shutil

import pytest
from helpers import ROOT, finish, random_model, refusal, run, said, save_model, spawn

from nanopause import source
from nanopause.serving import export

NEW_FILES = {
    "cap.py": "import torch\n\ndef cap(x, limit):\n    return limit * torch.tanh(x / limit)\n",
    "layers/__init__.py": "from .gate import Gate\nfrom .table import table\n",
    "layers/table.py": "import torch\n\ndef table(size):\n    return torch.arange(size).cos()\n",
    "layers/gate.py": """
import torch, extra.deep.scale
from torch import nn
from .table import (
    table,
)

class Gate(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.first, self.second = nn.Linear(size, size), nn.Linear(size, size)
        self.second.weight = self.first.weight
        self.register_buffer("count", torch.tensor(100_001))
        self.register_buffer("wave", table(size), persistent=False)

    def forward(self, x):
        from extra.deep import scale as again
        from . import table as function
        x = x + function(3).sum()
        return x * self.second(self.first(x) + self.wave).sigmoid() * (self.count % 3) * extra.deep.scale.BY * again.BY
""",
    "extra/deep/scale.py": "BY = 1.5\n",
}
EDITS = {
    "import torch\n": "import cap\nimport layers as parts\nimport torch\n",
    "    norm_eps: float": "    soft_cap: float = 3.0\n    norm_eps: float",
    "        self.embed = ": "        self.gate = parts.Gate(config.d_model)\n        self.embed = ",
    '''is applied."""\n''': '''is applied."""\n        '''
    "prediction = cap.cap(self.gate(prediction), self.config.soft_cap)\n",
}
IN_THE_FORK = """
import shutil, sys, torch
from pathlib import Path
from helpers import random_model, run, save_model
from nanopause.runs.checkpoint import open_checkpoint
folder = Path(sys.argv[1])
model = random_model(free_pause=True, soft_cap=2.0).eval()
for parameter in model.parameters():
    parameter.data = parameter.data.bfloat16().float()
run("convert", save_model(model, folder / "run"), "--export", folder / "hf")
assert not (folder / "cache").exists()

from transformers import AutoModelForCausalLM
tokens = torch.arange(40)[None]
for name in ("hf", "again"):
    theirs = AutoModelForCausalLM.from_pretrained(folder / name, trust_remote_code=True, dtype=torch.float32)
    torch.testing.assert_close(theirs(tokens).logits, model(tokens))
    assert theirs.model.gate.first.weight is theirs.model.gate.second.weight
    theirs.save_pretrained(folder / "again")
    shutil.copy(folder / "hf/tokenizer.json", folder / "again")
    run("convert", folder / name, "--out", folder / f"{name}_back")
    torch.testing.assert_close(open_checkpoint(folder / f"{name}_back").model()(tokens), model(tokens))
"""


def test_a_forks_export_carries_its_code_and_opens_only_as_that_fork(tmp_path):
    fork = tmp_path / "fork"
    shutil.copytree(ROOT / "nanopause", fork / "nanopause")
    for path in [*ROOT.glob("*.py"), ROOT / "tests/helpers.py"]:
        shutil.copy(path, fork)
    code = (fork / "model.py").read_text()
    for old, new in EDITS.items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    for name, text in (NEW_FILES | {"model.py": code}).items():
        (fork / name).parent.mkdir(parents=True, exist_ok=True)
        (fork / name).write_text(text)
    env = os.environ | dict(HF_HOME=str(tmp_path / "cache"), HF_HUB_OFFLINE="1")
    finish(spawn("-c", IN_THE_FORK, tmp_path, cwd=fork, env=env))
    assert json.loads((tmp_path / "hf/config.json").read_text())["stock"] is False
    assert not list(tmp_path.glob("hf/*/"))
    for name in ("hf", "again"):
        assert "edited model.py" in refusal("convert", tmp_path / name, "--out", tmp_path / "stock")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"F.silu(", b"F.gelu(", "other logits than the checkpoint"),
        (b"import torch\n", b"import torch\n__import__('model')\n", "does not run without this project"),
        (b"import torch\n", b"import torch\nopen('pyproject.toml').close()\n", "does not run without this project"),
        (b"keys = cache(keys, span)", b"cache(keys, span)", "other logits with a cache"),
    ],
)
def test_an_export_that_computes_something_else_is_not_written(tmp_path, monkeypatch, old, new, message):
    files = export.exported_code()
    assert old in files["model.py"]
    monkeypatch.setattr(export, "exported_code", lambda: files | {"model.py": files["model.py"].replace(old, new)})
    assert message in refusal("convert", save_model(random_model(), tmp_path / "run"), "--export", tmp_path / "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_edited_code_says_that_it_may_not_compute_an_imported_model(tmp_path, monkeypatch):
    run("convert", save_model(random_model(), tmp_path / "run"), "--export", tmp_path / "hf")
    assert "edited" not in said("convert", tmp_path / "hf", "--out", tmp_path / "one").replace(str(tmp_path), "")
    monkeypatch.setattr(source, "STOCK", "another")
    monkeypatch.setattr("convert.model_digest", lambda: "another")
    assert "has been edited" in said("convert", tmp_path / "hf", "--out", tmp_path / "two")
