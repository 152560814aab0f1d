"""The calls that SGLang's cache controller makes, from its own threads, turned into calls on blocks."""

import difflib
import logging
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_context

from tierstore.client.blocks import Blocks
from tierstore.client.client import connect
from tierstore.engines.sglang.chains import Chains, join
from tierstore.engines.sglang.gate import Gate
from tierstore.engines.sglang.identity import identify
from tierstore.engines.sglang.pages import Pages
from tierstore.keys import KEY_BYTES

log = logging.getLogger("tierstore")

_OPTIONS = ("address", "token", "tls_ca", "tls_cert", "tls_key", "timeout", "transport", "tenant")
_SGLANG_OPTIONS = ("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path", "allocator")
_KV = "kv"


class TierstoreStorage(HiCacheStorage):
    """Each host pool has its own namespace. A page is a block, and SGLang's chained SHA-256 of it is its key."""

    def __init__(self, config: Any, _: Any = None) -> None:
        options = _options(config.extra_config)
        launch = get_context().server_args.resolved_dict()
        _check_launch(launch)
        config.extra_config["interface_v1"] = 1  # The controller reads this next, and chooses the zero-copy calls.
        self._identity = identify(config, options.pop("tenant", ""))
        # SGLang has one rank write MLA's KV. Other hosts have their own daemon, and other context shards their own KV.
        self._all_write_kv = launch["nnodes"] > 1 or config.attn_cp_size > 1
        self._counts_misses = not (config.tp_rank or config.pp_rank or config.attn_cp_rank)
        self._client = connect(**options, required=False)
        self._pools: dict[str, tuple[Pages, Blocks]] = {}
        self._loads, self._stores = Chains(), Chains()

    @property
    def requires_rank_local_backup(self) -> bool:
        """Side pools are kept for each rank. A rank that stores a block which is already held copies nothing."""
        return self._all_write_kv or len(self._pools) > 1

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        blocks = self._register(_KV, mem_pool_host, replicated=self._identity.config.is_rank_replicated)
        self._gate = Gate(self._client, blocks)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != _KV:
            self._register(str(host_pool_name), host_pool, replicated=False)

    def _register(self, name: str, pool: Any, *, replicated: bool) -> Blocks:
        pages = Pages(pool)
        blocks = self._client.blocks(self._identity.namespace(name, pages, replicated=replicated))
        self._pools[name] = pages, blocks
        log.info("tierstore keeps the %s pool in %s", name, blocks.namespace)
        return blocks

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._find(_KV, keys, extra_info)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._load(_KV, keys, host_indices, extra_info)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._store(_KV, keys, host_indices, extra_info)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """The longest prefix for which every side pool has what it needs: all its pages, or the last few."""
        held = {_KV: self._find(_KV, keys, extra_info)}
        windows = {}
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                held[transfer.name] = self._find(transfer.name, keys[: held[_KV]], extra_info)
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                windows[transfer.name] = max(1, len(transfer.keys or ()))
            else:
                raise ValueError(f"tierstore cannot match the {transfer.name} pool by {transfer.hit_policy}")
        end = min(held.values())
        if not windows:
            return PoolTransferResult(end, held)
        while end and (shorter := min(self._window_end(name, keys, end, windows[name]) for name in windows)) < end:
            end = shorter
        return PoolTransferResult(end, held | dict.fromkeys(windows, end), [end] if end else [])

    def _window_end(self, pool: str, keys: list[str], end: int, window: int) -> int:
        """`end` if the window before it is held. Otherwise its first missing page, which no window may cover."""
        first = max(0, end - window)
        return first + self._find(pool, keys[first:end], None) if self._gate.open() else 0

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._load(one.name, one.keys, one.host_indices, extra_info) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._store(one.name, one.keys, one.host_indices, extra_info) for one in transfers}

    def _find(self, pool: str, keys: list[str], extra_info: Any) -> int:
        (pages, blocks), before = self._pools[pool], _before(extra_info)

        def find() -> int:
            chain, start = join(before + keys), len(before)
            if start:  # The engine has these pages and will not load them, so they would expire here while in use.
                blocks.touch(chain[: start * KEY_BYTES])
            found = blocks.prefetch(chain, start).tokens // pages.tokens if self._client.transport else 0
            if found < len(keys) and pool == _KV and self._counts_misses and self._client.transport:
                blocks.announce(chain, start, prompt_tokens=0)  # SGLang shows only a part of the prompt.
            return found

        return self._gate.call(find) if keys else 0

    def _load(self, pool: str, keys: list[str], indices: torch.Tensor, extra_info: Any) -> list[bool]:
        if not keys:
            return []
        pages, blocks = self._pools[pool]
        segments = pages.segments(indices, len(keys))

        def load() -> int:
            chain, start = self._loads.next(blocks, _before(extra_info), keys)
            return blocks.load(chain, segments, start).tokens // pages.tokens

        return _leading(self._gate.call(load), keys)

    def _store(self, pool: str, keys: list[str], indices: torch.Tensor, extra_info: Any) -> list[bool]:
        if not keys:
            return []
        pages, blocks = self._pools[pool]
        segments = pages.segments(indices, len(keys))

        def store() -> int:
            chain, start = self._stores.next(blocks, _before(extra_info), keys)
            held = blocks.store(chain, segments, start, wait=False).tokens // pages.tokens - start
            if held < 0 and self._client.transport:  # An earlier page is missing. These serve an engine that has it.
                return blocks.lookup(chain[start * KEY_BYTES :]).tokens // pages.tokens
            return held

        return _leading(self._gate.call(store), keys)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        self._gate.clear()

    def close(self) -> None:
        if _KV in self._pools:
            self._gate.close()
        self._client.close()

    def _copying_call(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("tierstore has only the zero-copy calls: use batch_get_v1 and batch_set_v1")

    get = set = batch_get = batch_set = _copying_call


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() - {*_OPTIONS, *_SGLANG_OPTIONS}:
        nearest = difflib.get_close_matches(name, _OPTIONS, 1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else f"they are {', '.join(_OPTIONS)}"
        raise ValueError(f"{name!r} is not an option of tierstore: {advice}")
    return {name: given[name] for name in _OPTIONS if name in given}


def _check_launch(launch: dict[str, Any]) -> None:
    options, *_, passes_prefix_keys = HybridCacheController.parse_storage_backend_extra_config(
        launch["hicache_storage_backend_extra_config"]
    )
    if launch["hicache_storage_backend"] != "dynamic" or options.get("class_name") != TierstoreStorage.__name__:
        raise ValueError(
            "tierstore cannot be attached to a running server, whose weights may have been updated: "
            "give it to --hicache-storage-backend at launch"
        )
    if not passes_prefix_keys:
        raise ValueError(
            'add "hicache_storage_pass_prefix_keys": true to --hicache-storage-backend-extra-config: '
            "without it, tierstore would evict the start of a prompt before its end"
        )


def _before(extra_info: Any) -> list[str]:
    return (extra_info and extra_info.prefix_keys) or []


def _leading(count: int, keys: list[str]) -> list[bool]:
    return [page < count for page in range(len(keys))]
