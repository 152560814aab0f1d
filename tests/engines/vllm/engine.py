"""vLLM's real scheduler, cache planner, page tensors and connector plumbing, around a model that checks its cache.

The model writes to each token's slot a number that stands for the whole prefix, the layer, the head and the rank. At
each step it checks every slot that attention would read, so one wrong page anywhere fails the test that is running.
"""

import json
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import patch

import torch
import xxhash
from safetensors.torch import save_file
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec, group_kernel_blocks
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

WINDOW = 96
LAYERS = {
    "full": ["full"] * 4,
    "window": ["window"] * 4,
    "full and window": ["window", "full"] * 2,
    "full and chunked": ["chunked", "full"] * 2,
    "full and mamba": ["mamba", "full"] * 2,
    "mamba": ["mamba"] * 4,
    "full and small-page window": ["wide window", "full"] * 2,
    "full and dflash": ["dflash window", "full"] * 2,
    "mla": ["mla"] * 4,
    "mla and indexer": ["mla", "indexer"] * 2,
    "reference window": ["reference window"] * 4,
}


def write_model(folder, weight=1, **settings):
    """vLLM reads the config. Only the connector reads the weights."""
    folder.mkdir(exist_ok=True)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 4}
    config |= {"hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 8192, "vocab_size": 32000}
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file({"weight": torch.full([8], weight, dtype=torch.bfloat16)}, folder / "model.safetensors")
    return folder


def _layer(kind, config):
    size = config.cache_config.block_size
    dtype = torch.uint8 if config.cache_config.cache_dtype.startswith("fp8") else config.model_config.dtype
    pages = AttentionSpec(block_size=size, num_kv_heads=2, head_size=8, dtype=dtype)
    if kind in ("mla", "indexer"):
        width = 72 if kind == "mla" else 24
        pages = MLAAttentionSpec(block_size=size, num_kv_heads=1, head_size=width, dtype=dtype, max_tp_shards=1)
    elif kind == "wide window":  # vLLM evens out page sizes by giving the other layers more tokens a page.
        pages = AttentionSpec(block_size=size, num_kv_heads=4, head_size=8, dtype=dtype)
    elif kind == "mamba":
        state = MambaSpec(size, ((24,),), (torch.float32,), page_size_padded=pages.page_size_bytes)
        caching = config.cache_config.enable_prefix_caching
        return managers.MambaManager.layer_config(state, enable_prefix_caching=caching)
    if kind == "reference window":
        return managers.RSWAManager.layer_config(pages, rswa_window=WINDOW)
    if kind == "dflash window":
        steps = config.max_concurrent_batches
        return managers.DFlashSlidingWindowManager.layer_config(pages, sliding_window=WINDOW, max_in_flight_steps=steps)
    if kind.endswith("window"):
        return managers.SlidingWindowManager.layer_config(pages, sliding_window=WINDOW)
    if kind == "chunked":
        return managers.ChunkedLocalAttentionManager.layer_config(pages, attention_chunk_size=192)
    return managers.FullAttentionManager.layer_config(pages)


@dataclass
class Result:
    id: str
    tokens: list = field(default_factory=list)
    cached: int | None = None
    finish: object = None
    told: dict | None = None  # The connector's part of the response


@dataclass
class _Layer:
    kind: str
    group: int
    block_tokens: int
    pages: torch.Tensor  # [blocks, heads, tokens, words]
    mark: int


class _Sequence:
    """A request as the workers see it. `marks[i]` stands for its first i tokens."""

    def __init__(self, seed, tokens, computed):
        self.marks, self.computed = [xxhash.xxh3_64_intdigest(seed.encode()) >> 2], computed
        for token in tokens:
            self.append(token)

    def append(self, token):
        self.marks.append(xxhash.xxh3_64_intdigest(token.to_bytes(4), self.marks[-1]) >> 2)
        return token


class Engine:
    """`overlap` schedules each step before the last one's output is in. `lookahead` is as under an EAGLE drafter."""

    def __init__(
        self, kind, model, options, *, layout="LBHNC", pages=400, kernel_block=None, overlap=False, drafts=0,
        lookahead=0, transfer=None, **arguments,
    ):  # fmt: skip
        ours = {"kv_connector": "TierstoreConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
        arguments = {"block_size": 16, "max_model_len": 2048, "max_num_batched_tokens": 2048} | arguments
        config = self.config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_num_seqs=8,
            num_gpu_blocks_override=pages,
            kv_transfer_config=KVTransferConfig(**(transfer(ours) if transfer else ours)),
            **arguments,
        ).create_engine_config()
        # The CPU's model runner has neither of these, so its config would refuse them. The scheduler has both.
        config.scheduler_config.async_scheduling = overlap
        if drafts:
            config.speculative_config = SpeculativeConfig(
                method="ngram",
                num_speculative_tokens=drafts,
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
            )
        config.num_hash_lookahead_tokens = self._lookahead = lookahead
        config.cache_config.kv_cache_layout = layout
        self._drafts, self._names = drafts, count()
        self._results, self._sequences, self._seeds, self._in_flight = {}, {}, {}, deque()
        self.events, self.transport, self.preemptions, self.faulty_step = Counter(), None, 0, False

        kinds = {f"model.layers.{i}.attn": layer for i, layer in enumerate(LAYERS[kind])}
        tp, pp = config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size
        stages = [list(kinds)[stage * 4 // pp : (stage + 1) * 4 // pp] for stage in range(pp)]
        layers = [{name: _layer(kinds[name], config) for name in stage} for stage in stages for _ in range(tp)]
        groups = get_global_kv_cache_groups(config, layers)
        cache, worker_caches = plan_kv_cache(config, layers, [1 << 30] * len(layers), groups)
        config.cache_config.num_gpu_blocks = cache.num_blocks
        config.cache_config.block_size = min(group.block_size for group in groups)

        self._workers, self._layers = [], []
        for rank, worker_cache in enumerate(worker_caches):
            sizes = [kernel_block] * len(groups) if kernel_block else None
            tensors = allocate_kv_cache(worker_cache, torch.device("cpu"), KVCacheLayout[layout], sizes)
            connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, worker_cache)
            with (
                patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector),
                patch("tierstore.engines.vllm.connector.get_tensor_model_parallel_rank", return_value=rank % tp),
            ):
                self._workers.append(ActiveKVConnector(config, tensors))
            for index, group in enumerate(worker_cache.kv_cache_groups):
                for name in group.layer_names:
                    shard = 0 if kind.startswith("mla") else rank % tp
                    mark = 1000 * list(kinds).index(name) + 100 * shard
                    self._layers.append(_Layer(kinds[name], index, group.block_size, tensors[name], mark))

        block, unit = resolve_kv_cache_block_sizes(cache, config)
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            config, cache, StructuredOutputManager(config), block, unit, collect_stats=True
        )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                divmod(rank, tp): worker.kv_connector.get_handshake_metadata()
                for rank, worker in enumerate(self._workers)
            }
        )
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self._workers))
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(unit, sha256, lookahead)

    def add(self, prompt, max_tokens=1, *, salt=None, lora=None, lora_weights="", ask=None, **sampling):
        if ask is not None:
            sampling["extra_args"] = {"kv_transfer_params": {"tierstore": ask}}
        name = str(next(self._names))
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling)
        self._seeds[name], self._results[name] = f"{salt or ''!a} {lora_weights}", Result(name)
        self.scheduler.add_request(
            Request(name, prompt, sampling, None, cache_salt=salt, lora_request=lora, block_hasher=self._hasher)
        )
        return self._results[name]

    def abort(self, result):
        self.scheduler.finish_requests(result.id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        step = self.scheduler.schedule()
        self.preemptions += len(step.preempted_req_ids or ())
        for worker in self._workers:
            worker.pre_forward(step)
        sampled = self._forward(step)
        names = list(sampled)
        outputs = [
            ModelRunnerOutput(
                req_ids=names,
                sampled_token_ids=list(sampled.values()),
                kv_connector_output=worker.post_forward(step.finished_req_ids),
            )
            for worker in self._workers
        ]
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        if not names:
            time.sleep(0.001)
        while len(self._in_flight) >= (self.config.max_concurrent_batches if names else 1):
            self._deliver(*self._in_flight.popleft())
        if self._drafts and not self.config.scheduler_config.async_scheduling:
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, [[1] * self._drafts for _ in names]))

    def _deliver(self, step, output):
        for outputs in self.scheduler.update_from_output(step, output).values():
            for update in outputs.outputs:
                result = self._results[update.request_id]
                result.tokens += update.new_token_ids
                result.finish = update.finish_reason
                result.told = (update.kv_transfer_params or {}).get("tierstore_result")
                if update.prefill_stats:
                    result.cached = update.prefill_stats.num_cached_tokens
            if stats := outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                stats = stats.get("TierstoreConnector", stats)
                self.transport = stats["transport"]
                self.events += Counter(stats["events"])

    def _forward(self, step):
        for new in step.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids)
            self._sequences[new.req_id] = _Sequence(self._seeds[new.req_id], tokens, new.num_computed_tokens)
        for layer in self._layers:
            if step.new_block_ids_to_zero and layer.kind != "mamba":
                group_kernel_blocks(layer.pages, self.config.cache_config.num_gpu_blocks)[
                    step.new_block_ids_to_zero
                ] = 0
        sampled, reads = {}, []
        for name, scheduled in step.num_scheduled_tokens.items():
            sequence, drafts = self._sequences[name], len(step.scheduled_spec_decode_tokens.get(name, ()))
            start, known = sequence.computed, len(sequence.marks) - 1
            accepted = sequence.marks[-1] % (drafts + 1)
            end = sequence.computed = start + scheduled - drafts + accepted
            sampled[name] = [sequence.append(sequence.marks[-1] % 30000) for _ in range(known, end + 1)]
            marks = torch.tensor(sequence.marks[1 + self._lookahead :][:end] + [-1] * (drafts - accepted))
            marks[start:] += self.faulty_step
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            for layer in self._layers:
                table = torch.tensor(tables[layer.group])
                if layer.kind == "mamba":
                    states = layer.pages.view(torch.int64)
                    if start:
                        state = states[table[(start - 1) // layer.block_tokens]]
                        assert (state == marks[start - 1] + layer.mark).all(), f"wrong state after {start} tokens"
                    states[table[(end - 1) // layer.block_tokens]] = marks[end - 1] + layer.mark
                    continue
                words, pages, slots, values = self._slots(layer, table, marks, start, len(marks))
                words[pages, :, slots] = values
                first = {"chunked": start // 192 * 192}.get(layer.kind, 0)
                first = max(0, start - WINDOW + 1) if layer.kind.endswith("window") else first
                if layer.kind == "dflash window":  # The drafter reads only from past the last token.
                    first = max(0, end - WINDOW + 1)
                reads.append((first, *self._slots(layer, table, marks, first, end)))
        for first, words, pages, slots, values in [] if self.faulty_step else reads:
            wrong = (words[pages, :, slots] != values).flatten(1).any(1).nonzero().flatten() + first
            assert not len(wrong), f"wrong KV at tokens {wrong[0]} to {wrong[-1]}"
        return sampled

    def _slots(self, layer, table, marks, start, end):
        words, at = layer.pages.view(torch.int64), torch.arange(start, end)
        slots = table[at // layer.block_tokens] * layer.block_tokens + at % layer.block_tokens
        _, heads, tokens, width = words.shape
        values = marks[start:end, None, None] + layer.mark + torch.arange(heads * width).view(heads, width)
        return words, slots // tokens, slots % tokens, values

    def run(self, until=None):
        deadline = time.monotonic() + 60
        while not until() if until else self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()

    def complete(self, *arguments, **options):
        """With the engine's own cache empty, so that any hit is the store's."""
        self.forget()
        result = self.add(*arguments, **options)
        self.run()
        return result

    def forget(self):
        """vLLM refuses while any page is held, so this also shows that none has leaked."""
        self.run()
        assert self.scheduler.reset_prefix_cache()

    def close(self):
        self.scheduler.shutdown()
        for worker in self._workers:
            worker.kv_connector.shutdown()
