"""Compile the decode kernels at the 1B's shape for a GPU that is not there: python tests/compile_for_gpu.py 90 1 32

The arguments are the compute capability and batch sizes. Each line gives a kernel and its bytes of shared memory.
"""

import sys
import types
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction

sys.path.insert(0, ".")
from nanopause.configurator import fill, read_configs
from nanopause.decode import fused
from nanopause.decode.cache import Cache
from nanopause.decode.generation import for_inference
from nanopause.model import GPT, Config
from train import Settings

capability, *batches = map(int, sys.argv[1:])
target, run, seen = GPUTarget("cuda", capability, 32), JITFunction.run, set()
driver = dict(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0)
triton.runtime.driver.set_active(types.SimpleNamespace(**driver))


def compile_only(self, *arguments, grid, warmup, **keys):
    kernel = run(self, *arguments, grid=grid, warmup=True, **keys)
    assert kernel.asm["cubin"]
    if kernel.hash not in seen:
        seen.add(kernel.hash)
        print(kernel.name, kernel.metadata.shared, flush=True)


def every_tiling(self, *arguments, **keys):
    self.nargs = dict(zip(self.arg_names, arguments, strict=False))
    for config in self.prune_configs(keys):
        self.fn.run(*arguments, **keys, **config.all_kwargs())


JITFunction.run, Autotuner.run = compile_only, every_tiling
config = replace(fill(Config, read_configs(["config/paper_1b.py"], Config, Settings)), n_layer=2, full_every=2)
with torch.device("meta"), torch.no_grad():
    for dtype in (torch.bfloat16, torch.float32):
        for batch, shared in ((batch, shared) for batch in batches for shared in (False, True)):
            model = for_inference(GPT(replace(config, free_pause=True, shared_ffn=shared)), dtype)
            cache = Cache(model, batch)
            fused.with_kernels(model)(torch.zeros(batch, 1, dtype=torch.long), cache=cache)
    fused.draw(torch.empty(1, config.vocab_size), torch.empty(1, config.vocab_size), 0.9)
