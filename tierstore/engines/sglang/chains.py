"""Chooses the keys that go to the daemon with each batch of pages.

The daemon evicts a prompt from its end only if one call names all of it. But SGLang moves 128 pages at a time, and
with one-token pages, naming the whole prefix every time would take several times as long as the copy.
"""

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from tierstore.client.blocks import Blocks

_BYTES_A_KEY = 32 << 10  # With a key for every so many bytes copied, keys are about a tenth of a call's time.


def join(hashes: list[str]) -> bytes:
    return bytes.fromhex("".join(hashes))


class Chains:
    """The batches of one of SGLang's threads, which alone uses it. What it chooses affects only the eviction order."""

    def __init__(self) -> None:
        self._unnamed: dict[Blocks, tuple[list[str], list[str]]] = {}  # Each pool's last batch, if it went alone

    def next(self, blocks: Blocks, before: list[str], batch: list[str]) -> tuple[bytes, int]:
        """The keys for a batch, and the block at which it starts. A prompt's last batch is usually short."""
        if (last := self._unnamed.pop(blocks, None)) and before[-1:] != last[1][-1:]:
            blocks.touch(join(last[0] + last[1]))  # That prompt ended with a full batch.
        if len(batch) == STORAGE_BATCH_SIZE and len(before) * _BYTES_A_KEY > len(batch) * blocks.namespace.block_bytes:
            self._unnamed[blocks] = before, batch
            return join(batch), 0
        return join(before + batch), len(before)
