from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Namespace(_message.Message):
    __slots__ = ("model", "revision", "adapter", "tenant", "dtype", "layout", "block_bytes", "block_tokens", "rank", "ranks")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    adapter: str
    tenant: str
    dtype: str
    layout: str
    block_bytes: int
    block_tokens: int
    rank: int
    ranks: int
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., adapter: _Optional[str] = ..., tenant: _Optional[str] = ..., dtype: _Optional[str] = ..., layout: _Optional[str] = ..., block_bytes: _Optional[int] = ..., block_tokens: _Optional[int] = ..., rank: _Optional[int] = ..., ranks: _Optional[int] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("namespace", "tokens", "keys", "start")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    tokens: _containers.RepeatedScalarFieldContainer[int]
    keys: bytes
    start: int
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tokens: _Optional[_Iterable[int]] = ..., keys: _Optional[bytes] = ..., start: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("tokens", "tiers")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    tiers: _containers.ScalarMap[str, int]
    def __init__(self, tokens: _Optional[int] = ..., tiers: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data", "checksum")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    checksum: int
    def __init__(self, data: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("prefix", "wait_seconds", "gpu", "max_blocks")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    wait_seconds: float
    gpu: str
    max_blocks: int
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., wait_seconds: _Optional[float] = ..., gpu: _Optional[str] = ..., max_blocks: _Optional[int] = ...) -> None: ...

class LoadReply(_message.Message):
    __slots__ = ("chunk", "result")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    result: Result
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("prefix", "no_wait", "wait_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    no_wait: bool
    wait_seconds: float
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., no_wait: bool = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class StoreMessage(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: StoreRequest
    chunk: Chunk
    def __init__(self, header: _Optional[_Union[StoreRequest, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("prefix", "tier", "wait_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    tier: str
    wait_seconds: float
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., tier: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("wait_seconds", "ticket")
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    wait_seconds: float
    ticket: int
    def __init__(self, wait_seconds: _Optional[float] = ..., ticket: _Optional[int] = ...) -> None: ...

class FlushReply(_message.Message):
    __slots__ = ("done", "ticket", "dropped_tokens", "boot_id")
    DONE_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DROPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    done: bool
    ticket: int
    dropped_tokens: int
    boot_id: str
    def __init__(self, done: bool = ..., ticket: _Optional[int] = ..., dropped_tokens: _Optional[int] = ..., boot_id: _Optional[str] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("capacity_bytes", "used_bytes", "kv_bytes", "blocks", "tokens", "leased_blocks", "hit_tokens", "evicted_blocks", "expired_blocks")
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LEASED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    used_bytes: int
    kv_bytes: int
    blocks: int
    tokens: int
    leased_blocks: int
    hit_tokens: int
    evicted_blocks: int
    expired_blocks: int
    def __init__(self, capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., kv_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., tokens: _Optional[int] = ..., leased_blocks: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., expired_blocks: _Optional[int] = ...) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("uptime_seconds", "tiers", "namespaces", "hit_tokens", "miss_tokens", "stored_tokens", "dropped_tokens", "unwritten_blocks", "corrupt_blocks", "disk_errors")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStats
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStats, _Mapping]] = ...) -> None: ...
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_ERRORS_FIELD_NUMBER: _ClassVar[int]
    uptime_seconds: float
    tiers: _containers.MessageMap[str, TierStats]
    namespaces: int
    hit_tokens: int
    miss_tokens: int
    stored_tokens: int
    dropped_tokens: int
    unwritten_blocks: int
    corrupt_blocks: int
    disk_errors: int
    def __init__(self, uptime_seconds: _Optional[float] = ..., tiers: _Optional[_Mapping[str, TierStats]] = ..., namespaces: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., miss_tokens: _Optional[int] = ..., stored_tokens: _Optional[int] = ..., dropped_tokens: _Optional[int] = ..., unwritten_blocks: _Optional[int] = ..., corrupt_blocks: _Optional[int] = ..., disk_errors: _Optional[int] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("boot_id", "arena_socket", "tiers")
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    ARENA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    arena_socket: str
    tiers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, boot_id: _Optional[str] = ..., arena_socket: _Optional[str] = ..., tiers: _Optional[_Iterable[str]] = ...) -> None: ...

class ArenaCall(_message.Message):
    __slots__ = ("hello", "lookup", "load", "store", "touch", "evict", "clear", "flush", "stats", "next", "pool", "prefetch", "clear_model")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    TOUCH_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    CLEAR_MODEL_FIELD_NUMBER: _ClassVar[int]
    hello: HelloRequest
    lookup: Prefix
    load: LoadRequest
    store: StoreRequest
    touch: Prefix
    evict: EvictRequest
    clear: Namespace
    flush: FlushRequest
    stats: StatsRequest
    next: Next
    pool: PoolRequest
    prefetch: Prefix
    clear_model: Model
    def __init__(self, hello: _Optional[_Union[HelloRequest, _Mapping]] = ..., lookup: _Optional[_Union[Prefix, _Mapping]] = ..., load: _Optional[_Union[LoadRequest, _Mapping]] = ..., store: _Optional[_Union[StoreRequest, _Mapping]] = ..., touch: _Optional[_Union[Prefix, _Mapping]] = ..., evict: _Optional[_Union[EvictRequest, _Mapping]] = ..., clear: _Optional[_Union[Namespace, _Mapping]] = ..., flush: _Optional[_Union[FlushRequest, _Mapping]] = ..., stats: _Optional[_Union[StatsRequest, _Mapping]] = ..., next: _Optional[_Union[Next, _Mapping]] = ..., pool: _Optional[_Union[PoolRequest, _Mapping]] = ..., prefetch: _Optional[_Union[Prefix, _Mapping]] = ..., clear_model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class ArenaReply(_message.Message):
    __slots__ = ("hello", "result", "lease", "flush", "stats", "pool", "invalid", "unavailable")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    hello: HelloReply
    result: Result
    lease: Lease
    flush: FlushReply
    stats: StatsReply
    pool: PoolReply
    invalid: str
    unavailable: str
    def __init__(self, hello: _Optional[_Union[HelloReply, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., flush: _Optional[_Union[FlushReply, _Mapping]] = ..., stats: _Optional[_Union[StatsReply, _Mapping]] = ..., pool: _Optional[_Union[PoolReply, _Mapping]] = ..., invalid: _Optional[str] = ..., unavailable: _Optional[str] = ...) -> None: ...

class Next(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Lease(_message.Message):
    __slots__ = ("first", "count", "extents", "hbm")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    HBM_FIELD_NUMBER: _ClassVar[int]
    first: int
    count: int
    extents: bytes
    hbm: bool
    def __init__(self, first: _Optional[int] = ..., count: _Optional[int] = ..., extents: _Optional[bytes] = ..., hbm: bool = ...) -> None: ...

class PoolRequest(_message.Message):
    __slots__ = ("gpu",)
    GPU_FIELD_NUMBER: _ClassVar[int]
    gpu: str
    def __init__(self, gpu: _Optional[str] = ...) -> None: ...

class PoolReply(_message.Message):
    __slots__ = ("ipc_handle", "address")
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    address: int
    def __init__(self, ipc_handle: _Optional[bytes] = ..., address: _Optional[int] = ...) -> None: ...
