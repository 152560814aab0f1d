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

class Selection(_message.Message):
    __slots__ = ("model", "tenant", "limit")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    limit: int
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("namespace", "tokens", "keys", "start", "control", "prompt_tokens", "local")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    tokens: _containers.RepeatedScalarFieldContainer[int]
    keys: bytes
    start: int
    control: Control
    prompt_tokens: int
    local: bool
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tokens: _Optional[_Iterable[int]] = ..., keys: _Optional[bytes] = ..., start: _Optional[int] = ..., control: _Optional[_Union[Control, _Mapping]] = ..., prompt_tokens: _Optional[int] = ..., local: bool = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("ttl_seconds", "breakpoints", "no_store")
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BREAKPOINTS_FIELD_NUMBER: _ClassVar[int]
    NO_STORE_FIELD_NUMBER: _ClassVar[int]
    ttl_seconds: float
    breakpoints: _containers.RepeatedCompositeFieldContainer[Breakpoint]
    no_store: bool
    def __init__(self, ttl_seconds: _Optional[float] = ..., breakpoints: _Optional[_Iterable[_Union[Breakpoint, _Mapping]]] = ..., no_store: bool = ...) -> None: ...

class Breakpoint(_message.Message):
    __slots__ = ("tokens", "ttl_seconds")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    ttl_seconds: float
    def __init__(self, tokens: _Optional[int] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("tokens", "tiers", "written_tokens", "miss")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    tiers: _containers.ScalarMap[str, int]
    written_tokens: int
    miss: Miss
    def __init__(self, tokens: _Optional[int] = ..., tiers: _Optional[_Mapping[str, int]] = ..., written_tokens: _Optional[int] = ..., miss: _Optional[_Union[Miss, _Mapping]] = ...) -> None: ...

class Miss(_message.Message):
    __slots__ = ("reason", "block", "idle_seconds")
    REASON_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    reason: str
    block: int
    idle_seconds: float
    def __init__(self, reason: _Optional[str] = ..., block: _Optional[int] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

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

class KeepWarmRequest(_message.Message):
    __slots__ = ("prefix", "seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    seconds: float
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., seconds: _Optional[float] = ...) -> None: ...

class CreateNamedRequest(_message.Message):
    __slots__ = ("prefix", "name", "ttl_seconds", "wait_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    name: str
    ttl_seconds: float
    wait_seconds: float
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., name: _Optional[str] = ..., ttl_seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class Name(_message.Message):
    __slots__ = ("name", "tenant", "ttl_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tenant: str
    ttl_seconds: float
    def __init__(self, name: _Optional[str] = ..., tenant: _Optional[str] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class NamedCache(_message.Message):
    __slots__ = ("name", "tenant", "model", "tokens", "bytes", "expires_in_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tenant: str
    model: str
    tokens: int
    bytes: int
    expires_in_seconds: float
    def __init__(self, name: _Optional[str] = ..., tenant: _Optional[str] = ..., model: _Optional[str] = ..., tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., expires_in_seconds: _Optional[float] = ...) -> None: ...

class NamedReply(_message.Message):
    __slots__ = ("caches", "pending")
    CACHES_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    caches: _containers.RepeatedCompositeFieldContainer[NamedCache]
    pending: bool
    def __init__(self, caches: _Optional[_Iterable[_Union[NamedCache, _Mapping]]] = ..., pending: bool = ...) -> None: ...

class NamespaceStats(_message.Message):
    __slots__ = ("namespace", "tokens", "bytes", "hit_tokens", "miss_tokens")
    class TokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class BytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    namespace: Namespace
    tokens: _containers.ScalarMap[str, int]
    bytes: _containers.ScalarMap[str, int]
    hit_tokens: int
    miss_tokens: int
    def __init__(self, namespace: _Optional[_Union[Namespace, _Mapping]] = ..., tokens: _Optional[_Mapping[str, int]] = ..., bytes: _Optional[_Mapping[str, int]] = ..., hit_tokens: _Optional[int] = ..., miss_tokens: _Optional[int] = ...) -> None: ...

class NamespacesReply(_message.Message):
    __slots__ = ("namespaces", "total")
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceStats]
    total: int
    def __init__(self, namespaces: _Optional[_Iterable[_Union[NamespaceStats, _Mapping]]] = ..., total: _Optional[int] = ...) -> None: ...

class RecordRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: int
    def __init__(self, cursor: _Optional[int] = ...) -> None: ...

class Recorded(_message.Message):
    __slots__ = ("seconds", "prompt_tokens", "block_tokens", "block_bytes", "ids")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    prompt_tokens: int
    block_tokens: int
    block_bytes: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., block_tokens: _Optional[int] = ..., block_bytes: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class RecordReply(_message.Message):
    __slots__ = ("requests", "cursor", "lost", "boot_id")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Recorded]
    cursor: int
    lost: int
    boot_id: str
    def __init__(self, requests: _Optional[_Iterable[_Union[Recorded, _Mapping]]] = ..., cursor: _Optional[int] = ..., lost: _Optional[int] = ..., boot_id: _Optional[str] = ...) -> None: ...

class SettingsRequest(_message.Message):
    __slots__ = ("reload",)
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    reload: bool
    def __init__(self, reload: bool = ...) -> None: ...

class SettingsReply(_message.Message):
    __slots__ = ("json", "changed", "need_restart")
    JSON_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    NEED_RESTART_FIELD_NUMBER: _ClassVar[int]
    json: str
    changed: _containers.RepeatedScalarFieldContainer[str]
    need_restart: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, json: _Optional[str] = ..., changed: _Optional[_Iterable[str]] = ..., need_restart: _Optional[_Iterable[str]] = ...) -> None: ...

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
    __slots__ = ("capacity_bytes", "used_bytes", "kv_bytes", "blocks", "tokens", "leased_blocks", "hit_tokens", "evicted_blocks", "expired_blocks", "removed_blocks", "admitted_bytes", "hit_bytes", "ttl_seconds")
    class RemovedBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LEASED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    used_bytes: int
    kv_bytes: int
    blocks: int
    tokens: int
    leased_blocks: int
    hit_tokens: int
    evicted_blocks: int
    expired_blocks: int
    removed_blocks: _containers.ScalarMap[str, int]
    admitted_bytes: int
    hit_bytes: int
    ttl_seconds: float
    def __init__(self, capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., kv_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., tokens: _Optional[int] = ..., leased_blocks: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., expired_blocks: _Optional[int] = ..., removed_blocks: _Optional[_Mapping[str, int]] = ..., admitted_bytes: _Optional[int] = ..., hit_bytes: _Optional[int] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class Latency(_message.Message):
    __slots__ = ("call", "tier", "counts", "seconds")
    CALL_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    call: str
    tier: str
    counts: _containers.RepeatedScalarFieldContainer[int]
    seconds: float
    def __init__(self, call: _Optional[str] = ..., tier: _Optional[str] = ..., counts: _Optional[_Iterable[int]] = ..., seconds: _Optional[float] = ...) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("uptime_seconds", "tiers", "namespaces", "hit_tokens", "miss_tokens", "stored_tokens", "dropped_tokens", "unwritten_blocks", "corrupt_blocks", "disk_errors", "requests", "misses", "miss_tokens_by_reason", "first_block_misses", "near_ttl_misses", "advice", "stored_bytes", "latency_bounds", "latencies", "named_caches", "shared_reachable", "shared_errors", "shared_unwritten_blocks", "shared_dropped_tokens")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStats
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStats, _Mapping]] = ...) -> None: ...
    class MissesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissTokensByReasonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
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
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    MISS_TOKENS_BY_REASON_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_MISSES_FIELD_NUMBER: _ClassVar[int]
    NEAR_TTL_MISSES_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LATENCY_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    LATENCIES_FIELD_NUMBER: _ClassVar[int]
    NAMED_CACHES_FIELD_NUMBER: _ClassVar[int]
    SHARED_REACHABLE_FIELD_NUMBER: _ClassVar[int]
    SHARED_ERRORS_FIELD_NUMBER: _ClassVar[int]
    SHARED_UNWRITTEN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHARED_DROPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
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
    requests: int
    misses: _containers.ScalarMap[str, int]
    miss_tokens_by_reason: _containers.ScalarMap[str, int]
    first_block_misses: int
    near_ttl_misses: int
    advice: _containers.RepeatedScalarFieldContainer[str]
    stored_bytes: int
    latency_bounds: _containers.RepeatedScalarFieldContainer[float]
    latencies: _containers.RepeatedCompositeFieldContainer[Latency]
    named_caches: int
    shared_reachable: bool
    shared_errors: int
    shared_unwritten_blocks: int
    shared_dropped_tokens: int
    def __init__(self, uptime_seconds: _Optional[float] = ..., tiers: _Optional[_Mapping[str, TierStats]] = ..., namespaces: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., miss_tokens: _Optional[int] = ..., stored_tokens: _Optional[int] = ..., dropped_tokens: _Optional[int] = ..., unwritten_blocks: _Optional[int] = ..., corrupt_blocks: _Optional[int] = ..., disk_errors: _Optional[int] = ..., requests: _Optional[int] = ..., misses: _Optional[_Mapping[str, int]] = ..., miss_tokens_by_reason: _Optional[_Mapping[str, int]] = ..., first_block_misses: _Optional[int] = ..., near_ttl_misses: _Optional[int] = ..., advice: _Optional[_Iterable[str]] = ..., stored_bytes: _Optional[int] = ..., latency_bounds: _Optional[_Iterable[float]] = ..., latencies: _Optional[_Iterable[_Union[Latency, _Mapping]]] = ..., named_caches: _Optional[int] = ..., shared_reachable: bool = ..., shared_errors: _Optional[int] = ..., shared_unwritten_blocks: _Optional[int] = ..., shared_dropped_tokens: _Optional[int] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("token",)
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    token: str
    def __init__(self, token: _Optional[str] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("boot_id", "arena_socket", "tiers", "tenant")
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    ARENA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    arena_socket: str
    tiers: _containers.RepeatedScalarFieldContainer[str]
    tenant: str
    def __init__(self, boot_id: _Optional[str] = ..., arena_socket: _Optional[str] = ..., tiers: _Optional[_Iterable[str]] = ..., tenant: _Optional[str] = ...) -> None: ...

class ArenaCall(_message.Message):
    __slots__ = ("hello", "lookup", "load", "store", "touch", "evict", "clear", "flush", "stats", "next", "pool", "prefetch", "clear_selected", "announce", "keep_warm", "namespaces", "create_named", "list_named", "extend_named", "delete_named", "record", "settings")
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
    CLEAR_SELECTED_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_FIELD_NUMBER: _ClassVar[int]
    KEEP_WARM_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    CREATE_NAMED_FIELD_NUMBER: _ClassVar[int]
    LIST_NAMED_FIELD_NUMBER: _ClassVar[int]
    EXTEND_NAMED_FIELD_NUMBER: _ClassVar[int]
    DELETE_NAMED_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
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
    clear_selected: Selection
    announce: Prefix
    keep_warm: KeepWarmRequest
    namespaces: Selection
    create_named: CreateNamedRequest
    list_named: Selection
    extend_named: Name
    delete_named: Name
    record: RecordRequest
    settings: SettingsRequest
    def __init__(self, hello: _Optional[_Union[HelloRequest, _Mapping]] = ..., lookup: _Optional[_Union[Prefix, _Mapping]] = ..., load: _Optional[_Union[LoadRequest, _Mapping]] = ..., store: _Optional[_Union[StoreRequest, _Mapping]] = ..., touch: _Optional[_Union[Prefix, _Mapping]] = ..., evict: _Optional[_Union[EvictRequest, _Mapping]] = ..., clear: _Optional[_Union[Namespace, _Mapping]] = ..., flush: _Optional[_Union[FlushRequest, _Mapping]] = ..., stats: _Optional[_Union[StatsRequest, _Mapping]] = ..., next: _Optional[_Union[Next, _Mapping]] = ..., pool: _Optional[_Union[PoolRequest, _Mapping]] = ..., prefetch: _Optional[_Union[Prefix, _Mapping]] = ..., clear_selected: _Optional[_Union[Selection, _Mapping]] = ..., announce: _Optional[_Union[Prefix, _Mapping]] = ..., keep_warm: _Optional[_Union[KeepWarmRequest, _Mapping]] = ..., namespaces: _Optional[_Union[Selection, _Mapping]] = ..., create_named: _Optional[_Union[CreateNamedRequest, _Mapping]] = ..., list_named: _Optional[_Union[Selection, _Mapping]] = ..., extend_named: _Optional[_Union[Name, _Mapping]] = ..., delete_named: _Optional[_Union[Name, _Mapping]] = ..., record: _Optional[_Union[RecordRequest, _Mapping]] = ..., settings: _Optional[_Union[SettingsRequest, _Mapping]] = ...) -> None: ...

class ArenaReply(_message.Message):
    __slots__ = ("hello", "result", "lease", "flush", "stats", "pool", "invalid", "unavailable", "namespaces", "named", "record", "settings")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    hello: HelloReply
    result: Result
    lease: Lease
    flush: FlushReply
    stats: StatsReply
    pool: PoolReply
    invalid: str
    unavailable: str
    namespaces: NamespacesReply
    named: NamedReply
    record: RecordReply
    settings: SettingsReply
    def __init__(self, hello: _Optional[_Union[HelloReply, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., flush: _Optional[_Union[FlushReply, _Mapping]] = ..., stats: _Optional[_Union[StatsReply, _Mapping]] = ..., pool: _Optional[_Union[PoolReply, _Mapping]] = ..., invalid: _Optional[str] = ..., unavailable: _Optional[str] = ..., namespaces: _Optional[_Union[NamespacesReply, _Mapping]] = ..., named: _Optional[_Union[NamedReply, _Mapping]] = ..., record: _Optional[_Union[RecordReply, _Mapping]] = ..., settings: _Optional[_Union[SettingsReply, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("gpu", "caller_share")
    GPU_FIELD_NUMBER: _ClassVar[int]
    CALLER_SHARE_FIELD_NUMBER: _ClassVar[int]
    gpu: str
    caller_share: float
    def __init__(self, gpu: _Optional[str] = ..., caller_share: _Optional[float] = ...) -> None: ...

class PoolReply(_message.Message):
    __slots__ = ("ipc_handle", "address")
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    address: int
    def __init__(self, ipc_handle: _Optional[bytes] = ..., address: _Optional[int] = ...) -> None: ...
