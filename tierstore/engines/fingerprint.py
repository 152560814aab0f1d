"""Fingerprints of weights, so that a namespace follows what a model is and not what it is called.

They cover every byte, because a fine-tune may change only a few. XXH3 keeps that cheap. It is no defence against
weights made to collide, but whoever chooses the weights already chooses the KV.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from time import time

import platformdirs
import torch
import xxhash

from tierstore import host

_SLICE_BYTES = 64 << 20
_SETTLED_SECONDS = 2  # A file changed more lately could change again within its timestamp's resolution.


def of_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Of named tensors, on any device."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        for part in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_SLICE_BYTES):
            digest.update(part.cpu().numpy().data)
    return digest.hexdigest()


def of_files(files: Iterable[Path]) -> str:
    """Of files, by their names and contents but not their directory. Each is read once, until it changes."""
    files = sorted(files, key=lambda file: file.name)
    with ThreadPoolExecutor(min(host.cores(), 8)) as threads:
        digests = list(threads.map(_of_file, files))
    return xxhash.xxh3_128_hexdigest(
        repr([(file.name, digest) for file, digest in zip(files, digests, strict=True)]).encode()
    )


def _of_file(file: Path) -> str:
    status = file.stat()
    # No program can set ctime, so a file that is rewritten in place has a new identity even with its old mtime.
    identity = (file.resolve(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = platformdirs.user_cache_path("tierstore-fingerprints") / xxhash.xxh3_128_hexdigest(repr(identity).encode())
    with suppress(OSError):
        return os.readlink(memo)  # A link, because it appears whole or not at all
    with file.open("rb") as stream:
        digest = file_digest(stream, xxhash.xxh3_128).hexdigest()
    if time() - status.st_ctime > _SETTLED_SECONDS:
        with suppress(OSError):
            memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            memo.symlink_to(digest)
    return digest
