"""Runs scripts in other clones, each in a process of its own that has the libraries loaded and none of our code.

A request is a line of JSON on standard input: the folder, the command, and where its output goes. The answer is its
exit status.
"""

import gc
import json
import os
import runpy
import sys
import traceback

import torch
import torch._dynamo
import torch.nn.attention.flex_attention
import torch.utils.flop_counter
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin, PreTrainedModel  # noqa: F401


def run(folder, command, output):
    os.chdir(folder)
    sys.argv, sys.path[0] = command, os.path.dirname(os.path.abspath(command[0]))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{output}.{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


torch.compile(torch.sin, backend="eager")(torch.ones(1))  # which loads more
gc.freeze()
while request := sys.stdin.readline():
    if (child := os.fork()) == 0:
        status = run(*json.loads(request))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
