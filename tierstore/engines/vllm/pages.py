"""Where a worker's pages are in memory. A page is opaque bytes, and only its strides are read."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import kv_cache_groups_tp_replicas
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from tierstore.copy.segments import Segments
from tierstore.engines.vllm.identity import digest
from tierstore.keys import ITEM_BYTES, Namespace


@dataclass(frozen=True)
class Part:
    """The layers of one cache group whose pages are `stride` bytes apart: most often, all of them."""

    shard: Namespace
    writes: bool  # Of the ranks that hold the same bytes, as with MLA, only the first saves them.
    stride: int
    first_page: Segments

    def segments(self, pages: list[int]) -> Segments:
        places = np.array(pages, np.int64).reshape(-1, 1) * self.stride
        return Segments(places, self.first_page.offsets, self.first_page.lengths, self.first_page.gpu)


def find_parts(
    config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor], tp_rank: int
) -> list[list[Part]]:
    """For each cache group. Pipeline stages differ in their layers' names, which are in the namespace."""
    tp_size, groups = config.parallel_config.tensor_parallel_size, []
    for group in cache.kv_cache_groups:
        replicas = kv_cache_groups_tp_replicas([group], tp_size)
        by_stride: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name in sorted(group.layer_names):
            pages = group_kernel_blocks(tensors[name], cache.num_blocks)
            by_stride[pages.stride(0) * pages.itemsize][name] = pages[0]
        parts = []
        for stride, layers in by_stride.items():
            first_page = _segments(list(layers.values()))
            dtypes = {str(page.dtype).removeprefix("torch.") for page in layers.values()}
            shard = Namespace(
                model="vllm",
                dtype=min(dtypes) if len(dtypes) == 1 and min(dtypes) in ITEM_BYTES else "uint8",
                layout=digest([group.manager_config, [_format(config, *layer) for layer in layers.items()]]),
                block_bytes=first_page.block_bytes,
                block_tokens=group.block_size,
                rank=tp_rank // replicas,
                ranks=tp_size // replicas,
            )
            parts.append(Part(shard, tp_rank % replicas == 0, stride, first_page))
        groups.append(parts)
    return groups


def _memory_order(page: torch.Tensor) -> list[int]:
    return sorted((dim for dim in range(page.ndim) if page.shape[dim] > 1), key=page.stride, reverse=True)


def _segments(layers: list[torch.Tensor]) -> Segments:
    """Layer after layer, each in its memory's order, so that the order does not depend on the size of the cache."""
    runs: list[list[int]] = []
    for page in layers:
        dims, length = _memory_order(page), 1
        while dims and page.stride(dims[-1]) == length:
            length *= page.shape[dims.pop()]
        starts = [0]
        for dim in dims:
            starts = [start + i * page.stride(dim) for start in starts for i in range(page.shape[dim])]
        for start in starts:
            address = page.data_ptr() + start * page.itemsize
            if runs and sum(runs[-1]) == address:
                runs[-1][1] += length * page.itemsize
            else:
                runs.append([address, length * page.itemsize])
    addresses, lengths = zip(*runs, strict=True)
    return Segments.of([[0]], addresses, lengths, layers[0].device.index if layers[0].is_cuda else None)


def _format(config: VllmConfig, name: str, page: torch.Tensor) -> Any:
    """All that gives a layer's bytes their meaning. Back ends may order the same shape differently."""
    layer = config.compilation_config.static_forward_context.get(name)
    backend = layer.get_attn_backend().get_name() if layer else None
    scales = [getattr(layer, scale).tolist() for scale in ("_q_scale", "_k_scale", "_v_scale") if hasattr(layer, scale)]
    states = getattr(layer, "kv_cache", None)  # A Mamba layer's, whose axes a setting can swap
    shapes = [state.shape[1:] for state in states] if isinstance(states, tuple | list) else None
    return [name, page.device.type, page.dtype, page.shape, _memory_order(page), backend, scales, shapes]
