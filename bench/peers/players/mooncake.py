"""Mooncake Store: a master, a daemon that owns the memory, and a client whose buffers come from their shared pool."""

import ctypes
import os
from pathlib import Path

import mooncake
import numpy as np
from mooncake.store import MooncakeDistributedStore

from bench.peers.player import Player, free_port, uncache, wait_until
from bench.peers.work import Work, files_under

_PROGRAMS = Path(mooncake.__file__).parent


class Mooncake(Player):
    """Each chunk is one contiguous value, so Mooncake is spared the gathering that a KV tensor needs."""

    def __init__(self, work: Work, directory: Path, tcp: bool = False) -> None:
        super().__init__(work, directory)
        master, daemon, offload = free_port(), free_port(), f"--enable_offload={work.disk}".lower()
        chunks = work.tokens // work.chunk
        self._segment = f"127.0.0.1:{free_port()}"
        self.serve(
            [
                _PROGRAMS / "mooncake_master",
                *(f"--rpc_port={master}", f"--metrics_port={free_port()}", offload),
                *["--default_kv_lease_ttl=1000"] * work.disk,  # A copy in memory cannot be cleared while it is leased.
            ],
            master,
        )
        self.serve(
            [
                _PROGRAMS / "mooncake_client",
                *(f"--host={self._segment}", f"--port={daemon}", f"--master_server_address=127.0.0.1:{master}"),
                *("--metadata_server=P2PHANDSHAKE", f"--global_segment_size={work.capacity}", offload),
                f"--threads={os.cpu_count()}",
            ],
            daemon,
            MC_STORE_MEMCPY="1",
            MOONCAKE_OFFLOAD_FILE_STORAGE_PATH=str(directory),
            MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT="4",  # It never writes a bucket that is not full.
            MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS="1",
            MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(work.capacity),
        )
        remote = MooncakeDistributedStore()
        _ok(remote.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", f"127.0.0.1:{master}"))
        self._store = remote if tcp else MooncakeDistributedStore()
        # Only a full client can clear a copy from memory, and only of what it has stored itself.
        self._writer = remote if work.disk else self._store
        if tcp:
            memory = np.zeros(work.bytes // 2, np.uint16)
        else:
            _ok(self._store.setup_dummy(work.capacity, 16 << 20, f"127.0.0.1:{daemon}"))
            pooled = ctypes.c_uint16 * (work.bytes // 2)
            memory = np.ctypeslib.as_array(pooled.from_address(self._store.alloc_from_mem_pool(work.bytes)))
        for client in {self._store, self._writer}:
            _ok(client.register_buffer(memory.ctypes.data, work.bytes))
        memory = memory.reshape(chunks, -1)
        self.use(memory)
        self._places = [chunk.ctypes.data for chunk in memory], [chunk.nbytes for chunk in memory]

    def store(self) -> int:
        return self._writer.batch_put_from(self.chunk_keys(), *self._places).count(0) * self.work.chunk

    def lookup(self) -> int:
        return self._held(self.chunk_keys())

    def load(self) -> int:
        return self._get(self.chunk_keys())

    def lookup_and_load(self) -> int:
        keys = self.chunk_keys()
        return min(self._held(keys), self._get(keys))

    def _held(self, keys: list[str]) -> int:
        return self._store.batch_is_exist(keys).count(1) * self.work.chunk

    def _get(self, keys: list[str]) -> int:
        return self._store.batch_get_into(keys, *self._places).count(self._places[1][0]) * self.work.chunk

    def forget(self) -> None:
        self._store.remove_all(True)

    def chill(self) -> None:
        keys = self.chunk_keys()

        def replicas() -> list:
            return [replica for held in self._writer.batch_get_replica_desc(keys).values() for replica in held]

        wait_until(lambda: sum(replica.is_local_disk_replica() for replica in replicas()) == len(keys))
        while any(replica.is_memory_replica() for replica in replicas()):
            wait_until(lambda: self._writer.batch_replica_clear(keys, self._segment), 20)
        uncache(files_under(self.directory))


def _ok(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake failed with status {status}")
