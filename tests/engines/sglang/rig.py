"""One rank of an SGLang server, less its model: real arguments, pools, radix tree, cache controller and threads."""

from tests.engines.sglang import cpu  # noqa: F401

# isort: split

import atexit
import json
import time
from array import array
from itertools import count

import msgspec
import torch
from safetensors.torch import save_file
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.device_pool_info import MLASplitBuffers
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs
from sglang.test.tree_slots import tree_slots_of

ATTACH = {
    "backend_name": "tierstore",
    "module_path": "tierstore.engines.sglang",
    "class_name": "TierstoreStorage",
    "hicache_storage_pass_prefix_keys": True,
}
WINDOW = 128
_numbers = count()


def write_model(directory, seed=0, **config):
    directory.mkdir(exist_ok=True)
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"} | shape | config
    (directory / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.full((64, 64), float(seed))}, directory / "model.safetensors")
    return str(directory)


def prompt(length, seed=0):
    return torch.randint(1000, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


class SplitPool(memory_pool.MLATokenToKVPool):
    """Describes its buffers as the Ascend pool does, which is what the two split host layouts need."""

    def get_device_pool_infos(self):
        (info,) = super().get_device_pool_infos()
        pages = self.layer_num, self.size // self.page_size + 1, self.page_size, 1
        k, v = (torch.zeros(*pages, width, dtype=self.dtype) for width in (self.kv_lora_rank, self.qk_rope_head_dim))
        buffers = MLASplitBuffers(
            k=k,
            v=v,
            index_k=None,
            index_scales=None,
            index_layer_indices=(),
            k_width=self.kv_lora_rank,
            v_width=self.qk_rope_head_dim,
            index_width=0,
        )
        split = msgspec.structs.replace(info.buffer_info, buffers=buffers, data_ptrs=None)
        return (msgspec.structs.replace(info, buffer_info=split),)


def _device_side(kind, size, page, dtype, shape):
    """The pools that a model runner would make, and the components of its tree."""
    common = {"size": size, "page_size": page, "dtype": dtype, "device": "cpu", "enable_memory_saver": False}
    heads = {"head_num": 2, "head_dim": 16}
    latent = {"kv_lora_rank": 40, "qk_rope_head_dim": 16, "layer_num": 3}
    rows = {"size": 4, "row_width": size, "device": "cpu", "enable_memory_saver": False}
    requests, components = memory_pool.ReqToTokenPool(**rows), [ComponentType.FULL]
    if kind == "swa":
        pool = SWAKVPool(size_swa=size, swa_attention_layer_ids=[0, 2], full_attention_layer_ids=[1], **heads, **common)
        allocator = SWATokenToKVPoolAllocator(size, size, page, dtype, "cpu", pool, False)
        return requests, allocator, [*components, ComponentType.SWA]
    if kind == "mamba":
        state = Mamba2StateShape.create(
            tp_world_size=1, intermediate_size=32, n_groups=1, num_heads=2, head_dim=16, state_size=8, conv_kernel=4
        )
        requests = memory_pool.HybridReqToTokenPool(
            mamba_size=16,
            mamba_spec_state_size=4,
            cache_params=Mamba2CacheParams(shape=state, layers=[0, 2]),
            mamba_layer_ids=[0, 2],
            enable_mamba_extra_buffer=True,
            **rows,
        )
        pool = memory_pool.HybridLinearKVPool(
            full_attention_layer_ids=[1], mamba_pool=requests.mamba_pool, **heads, **common
        )
        components.append(ComponentType.MAMBA)
    elif kind == "dsa":
        pool = memory_pool.DSATokenToKVPool(index_head_dim=128, kv_cache_dim=56, **latent, **common)
    else:
        pool_class, default = {
            "mha": (memory_pool.MHATokenToKVPool, heads | {"layer_num": 3}),
            "mla": (memory_pool.MLATokenToKVPool, latent),
            "split": (SplitPool, latent),
        }[kind]
        pool = pool_class(**default | shape, **common)
    if page == 1:
        allocator = TokenToKVPoolAllocator(size, dtype, "cpu", pool, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(size, page, dtype, "cpu", pool, False)
    if kind == "mamba":
        allocator.state = requests.state
    return requests, allocator, components


def _page_bytes(pool, index):
    """Read from the pool's tensors, so that it does not depend on the addresses that the back end uses."""
    page = index // pool.page_size
    if pool.layout == "page_first_kv_split":
        parts = [pool.k_buffer[page], pool.v_buffer[page]]
    elif pool.layout == "layer_first_kv_split":
        parts = [pool.k_buffer[:, page], pool.v_buffer[:, page]]
    elif type(pool).__name__.startswith("Asymmetric"):
        rows = page if pool.layout == "page_first_direct" else slice(index, index + pool.page_size)
        parts = [pool.k_buffer[rows], pool.v_buffer[rows]]
    else:
        parts = [pool.get_data_page(index)]
    return b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts)


def _scramble(pool):
    random = torch.Generator().manual_seed(next(_numbers))
    for name in ("kv_buffer", "k_buffer", "v_buffer", "index_k_with_scale_buffer", "temporal_buffer", "conv_buffer"):
        buffers = getattr(pool, name, None)
        for buffer in buffers if isinstance(buffers, list | tuple) else [buffers]:
            if buffer is not None:
                flat = buffer.view(-1).view(torch.uint8)
                (flat if len(flat) % 8 else flat.view(torch.int64)).random_(generator=random)


class Engine:
    """SGLang's settings are global to the process, but a back end reads them only as it starts."""

    def __init__(
        self, model, options, *, kind="mha", page=16, size=2048, kv=torch.bfloat16, shape=None, rank=0, **flags
    ):
        flags = {
            "model_path": model,
            "device": "cpu",
            "page_size": page,
            "enable_hierarchical_cache": True,
            "hicache_ratio": 2,
            "hicache_write_policy": "write_through",
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config": json.dumps(ATTACH | {"prefetch_threshold": 1} | options),
        } | flags
        layout = flags.pop("hicache_mem_layout", "page_first")
        reset_context()
        args = ServerArgs(**flags)
        args.resolve_once()
        args.check_server_args()
        context = publish(args, role="scheduler", ranks=SpawnRanks(world_rank=rank))
        context.override("test", hicache_mem_layout=layout)  # SGLang would swap it for one that the CPU can fill.
        requests, self.allocator, components = _device_side(kind, size, page, kv, shape or {})
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=requests,
            token_to_kv_pool_allocator=self.allocator,
            page_size=page,
            enable_media_prefix=True,
            sliding_window_size=WINDOW if kind == "swa" else None,
            enable_mamba_extra_buffer=kind == "mamba",
            tree_slots=tree_slots_of(components, window=WINDOW, checkpoint_interval=page),
        )
        self.kind, self.page, self.tree = kind, page, UnifiedRadixCache(params)
        self.tree.init_hicache(args, params)
        self.controller = self.tree.cache_controller
        self.backend = self.controller.storage_backend
        self.pools = {entry.name: entry.host_pool for entry in self.controller.mem_pool_host.entries}
        for pool in self.pools.values():
            _scramble(pool)

    def _step_until(self, condition):
        until(lambda: self.tree.check_hicache_events() or condition())

    def insert(self, tokens, **key):
        """Finish a prefill, and wait until SGLang has written it through to storage."""
        params = InsertParams(key=RadixKey(array("q", tokens), **key), value=self._allocate(len(tokens)))
        if self.kind == "mamba":
            params.mamba_value = self.allocator.state_slots.alloc(1)
        self.tree.insert(params)
        self._step_until(lambda: not self.tree.ongoing_write_through and not self.tree.ongoing_backup)

    def _allocate(self, length):
        if self.kind != "swa":
            return self.allocator.alloc(length)
        full = self.allocator.full_attn_allocator.alloc(length)
        window = self.allocator.swa_attn_allocator.alloc(length)
        self.allocator.full_to_swa_index_mapping[full] = window
        return full

    def prefetch(self, tokens, **key):
        """Queue a request as the scheduler does, and return the tokens that came from storage."""
        tree, request = self.tree, CacheRequestHandle(str(next(_numbers)), 0)
        node, matched = self.match(tokens, **key)
        tree.prefetch_from_storage(
            request,
            node,
            array("q", tokens[matched:]),
            tree.get_last_hash_value(node),
            tree.get_prefix_hash_values(node),
            matched_prefix_tokens=tokens[:matched],
            **key,
        )
        self._step_until(lambda: tree.check_prefetch_progress(request))
        return tree.pop_prefetch_loaded_tokens(request)

    def match(self, tokens, **key):
        """The last node of the prefix that the engine itself holds, and its length."""
        match = self.tree.match_prefix(MatchPrefixParams(key=RadixKey(array("q", tokens), **key)))
        return match.last_host_node, match.device_prefix_len + match.host_hit_length

    def host_pages(self, tokens, **key):
        """{(pool, page hash): bytes} for all that the host pools hold of a prompt, in order."""
        core, (node, _), pages = self.tree.tree_core, self.match(tokens, **key), {}
        while not core.is_root(node):
            spec = core.build_storage_backup_spec(node, False)
            parts = [(name, spec.hash_value, spec.host_value) for name in self.pools.keys() & {"kv", "indexer"}]
            parts += [(one.name, one.keys, one.host_indices) for some in spec.comp_xfers.values() for one in some]
            for name, hashes, indices in parts:
                starts = indices[:: self.pools[name].page_size].tolist()
                read = {(name, h): _page_bytes(self.pools[name], i) for h, i in zip(hashes, starts, strict=True)}
                pages = read | pages
            node = core.get_parent_node_id(node)
        return pages

    def save(self, tokens, **key):
        self.insert(tokens, **key)
        return self.host_pages(tokens, **key)

    def flush(self):
        """Empty the engine's own cache."""
        self.tree.reset()
        self.allocator.clear()

    def wait_for_daemon(self):
        until(self.backend._gate.open)

    def close(self):
        atexit.unregister(self.tree.shutdown)
        self.tree.shutdown()
