"""Plain PyTorch stand-ins for functions of `vllm._cpu_ops`.

`rows` maps each request of the batch to its row in the runner's state tensors.
`starts` holds the offset of each request's tokens in the batch, then their total.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def _requests(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each request's state row, and where its tokens start and end in the batch."""
    for row, (start, end) in zip(rows.tolist(), pairwise(starts.tolist()), strict=False):
        yield row, start, end


def _pages(key_cache: Tensor) -> Tensor:
    """Undo the CPU backend's split into a K half and a V half.

    The result is the tensor that a connector is given, [blocks, heads, tokens, K then V].
    Using it as such makes a page mean what it does on a GPU.
    """
    blocks, heads, tokens, dim = key_cache.shape
    return key_cache.as_strided((blocks, heads, tokens, 2 * dim), (*key_cache.stride()[:2], 2 * dim, 1))


def write_cache(key: Tensor, value: Tensor, key_cache: Tensor, _: Tensor, slots: Tensor, *__: Any, **___: Any) -> None:
    size = key_cache.shape[2]
    live = (slots >= 0).nonzero().flatten()
    _pages(key_cache)[slots[live] // size, :, slots[live] % size] = torch.cat((key[live], value[live]), dim=-1)


def attend(
    *,
    query: Tensor,
    key_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    sliding_window: int,
    **options: Any,
) -> None:
    plain = options["causal"] and not options["softcap"] and options["kv_cache_dtype"] == "auto"
    if not plain or options["alibi_slopes"] is not None or options["s_aux"] is not None:
        raise NotImplementedError("the rig has only plain causal attention, on an unquantized cache")
    pages, size = _pages(key_cache), key_cache.shape[2]
    for table, (length, start, end) in zip(block_table, _requests(seq_lens, query_start_loc), strict=False):
        reach = sliding_window if sliding_window > 0 else length
        first = max(0, length - (end - start) - reach + 1)  # Pages before the window have been given to others.
        held = pages[table[first // size : (length + size - 1) // size]].transpose(0, 1).flatten(1, 2)
        key, value = held[None, :, first % size :][:, :, : length - first].chunk(2, dim=-1)
        back = torch.arange(length - (end - start), length)[:, None] - torch.arange(first, length)
        mask = (back >= 0) & (back < reach)
        queries = query[None, start:end].transpose(1, 2)
        result = scaled_dot_product_attention(queries, key, value, mask, scale=scale, enable_gqa=True)
        output[start:end] = result[0].transpose(0, 1)


def attend_latent(out: Tensor, query: Tensor, cache: Tensor, scale: float, tables: Tensor, lengths: Tensor) -> None:
    """MLA's decode step: the start of each cached latent is also its value."""
    for i, length in enumerate(lengths.tolist()):
        held = cache[tables[i, : -(-length // 16)]].reshape(-1, query.shape[-1])[:length]
        out[i] = (query[i] @ held.T * scale).softmax(dim=-1) @ held[:, : out.shape[-1]]


def convolve_step(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, _: Any, rows: Tensor, *__: Any
) -> Tensor:
    """A short convolution's decode step, with no activation."""
    window = torch.cat((states[rows], x[..., None]), dim=-1)
    states[rows] = window[..., 1:]
    return (window * weight).sum(dim=-1) + (0 if bias is None else bias)


def gather_tables(tables: Tensor, out: Tensor, rows: Tensor, counts: Tensor, _: int) -> None:
    for i, row in enumerate(rows.tolist()):
        out[i, : counts[row]] = tables[row, : counts[row]]


def map_slots(
    tables: Tensor, slots: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    slots.fill_(pad)
    if enabled:
        for row, start, end in _requests(rows, starts):
            at = positions[start:end]
            slots[start:end] = tables[row, at // size].long() * size + at % size


def fill_prompts(
    ids: Tensor, _: Tensor, rows: Tensor, starts: Tensor, tokens: Tensor, prefill: Tensor, computed: Tensor
) -> None:
    for row, start, end in _requests(rows, starts):
        if computed[row] < prefill[row]:
            ids[start:end] = tokens[row, computed[row] :][: end - start]


def fill_positions(rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    for i, (row, start, end) in enumerate(_requests(rows, starts)):
        positions[start:end] = computed[row] + torch.arange(end - start)
        lengths[i] = computed[row] + end - start


def fill_decodes(
    ids: Tensor, rows: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prefill: Tensor, *_: Any
) -> Tensor:
    """Feed back each decoding request's last token; return the places that need logits."""
    ends = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prefill[rows]
    ids[ends[decoding]] = last[rows[decoding], 0].to(ids.dtype)
    return ends


def sample(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divide: bool, *_: Any
) -> Tensor:
    chosen = logits.argmax(dim=-1)
    for i, row in enumerate(rows.tolist()):
        if temperatures[row] > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[i]))))
            scores = logits[i].float() / (temperatures[row] if divide else 1)
            chosen[i] = torch.multinomial(scores.softmax(dim=-1), 1, generator=generator)
    return chosen


def record_step(
    rows: Tensor,
    computed: Tensor,
    last: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    _: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total: Tensor,
) -> None:
    """An early pipeline stage hears of samples late: it passes no `starts`, and a negative row for a request gone."""
    for i, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if starts is not None:
            computed[row] += starts[i + 1] - starts[i]
        for token in sampled[i, : num_sampled[i]].tolist():
            last[row] = tokens[row, total[row]] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1


def bias_logits(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    _: Tensor,
    stops: Tensor,
    __: bool,
) -> None:
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if num_allowed[row]:
            scores[~torch.isin(torch.arange(len(scores)), allowed[row, : num_allowed[row]])] = -torch.inf
        scores[biased[row, : num_biased[row]]] += biases[row, : num_biased[row]]
        if position + 1 < min_lengths[row]:
            scores[stops[row, : num_stops[row]]] = -torch.inf


def next_tokens(_: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """The token after each of the batch's, for prompt logprobs."""
    after = [tokens[row].roll(-1 - int(computed[row]))[: end - start] for row, start, end in _requests(rows, starts)]
    return torch.cat(after).long()


STAND_INS: dict[str, Callable[..., Tensor | None]] = {
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": write_cache,
    "cpu_attention_with_kv_cache": attend,
    "mla_decode_kvcache_cpu": attend_latent,
    "causal_conv1d_update_cpu_vec": convolve_step,
    "gather_block_table_cpu": gather_tables,
    "compute_slot_mapping_cpu": map_slots,
    "prepare_prefill_inputs_cpu": fill_prompts,
    "prepare_pos_seq_lens_cpu": fill_positions,
    "combine_sampled_and_draft_tokens_cpu": fill_decodes,
    "gumbel_sample_cpu": sample,
    "post_update_cpu": record_step,
    "apply_logit_bias_cpu": bias_logits,
    "get_prompt_logprobs_token_ids_cpu": next_tokens,
}
