"""Named tensors in a safetensors file, with a checksum."""

import errno
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nanopause.errors import Damaged, first_line

Tensors = dict[str, Tensor]


def checksum(tensors: Tensors) -> str:
    with ThreadPoolExecutor() as pool:
        views = (tensors[name].reshape(-1).view(torch.uint8).numpy().data for name in sorted(tensors))
        return f"{zlib.crc32(repr(list(pool.map(zlib.crc32, views))).encode()):08x}"


def write_tensors(path: Path, tensors: Tensors) -> str:
    """Returns their checksum."""
    own, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses tied weights
        storages.add(storage)
    path.touch()
    mode, digest = path.stat().st_mode, checksum(own)
    try:
        save_file(own, path, metadata={"format": "pt", "checksum": digest})
    except SafetensorError as error:
        raise OSError(errno.EIO, first_line(error), str(path)) from None
    path.chmod(mode)  # safetensors makes its files private, whatever the umask
    return digest


def read_tensors(path: Path, copy: bool = True) -> Tensors:
    """Without `copy` they map the file, and are misaligned, which changes a matmul's speed and last bits."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get("checksum")  # a file that someone edited has none
    except (SafetensorError, FileNotFoundError) as error:
        raise Damaged(f"{path} is damaged ({first_line(error)})") from None
    if expected and expected != checksum(tensors):
        raise Damaged(f"{path} is damaged (its checksum differs)")
    return {name: tensor.clone() for name, tensor in tensors.items()} if copy else tensors
