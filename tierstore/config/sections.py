"""Every key, with its default and its meaning."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tierstore import host
from tierstore.address import default_address
from tierstore.config import values
from tierstore.config.values import GIB, Seconds, Size
from tierstore.core.terms import Terms
from tierstore.keys import BLOCK_TOKENS, SPAN_TOKENS

Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ServerConfig(Section):
    listen: values.Addresses = Field(default_factory=lambda: [default_address()])
    """Where clients connect: "unix:PATH", "HOST:PORT", or a list."""
    token: values.Token = Field(None, repr=False)
    """The admin's token for TCP. Without one, the daemon makes its own."""
    trusted_users: values.Ids = []
    """User ids that get shared memory and every call, as the daemon's own user does."""
    trusted_groups: values.Ids = []
    """The same, by group id."""
    tls_cert: values.OptionalPath = None
    """A PEM certificate chain for gRPC over TCP, which needs one beyond loopback."""
    tls_key: values.OptionalPath = None
    """Its private key."""
    tls_client_ca: values.OptionalPath = None
    """With this, a client must also show a certificate that it signed."""
    http: values.TcpAddress = None
    """A "HOST:PORT" for the dashboard, /metrics and /healthz."""
    log_format: Literal["text", "json"] = "text"
    """Either "text", or "json" for one object a line."""
    shutdown_deadline: Seconds = 20.0
    """How long SIGTERM may spend writing to disk."""

    @model_validator(mode="after")
    def _encrypted_beyond_loopback(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both tls_cert and tls_key")
        for address in self.listen:
            if not (address.is_local or self.tls_cert):
                raise ValueError(f"listen has {address}, which is beyond loopback and so needs tls_cert and tls_key")
        return self


class TierConfig(Section):
    ttl: Seconds = math.inf
    max_age: Seconds = math.inf
    """The time since a block's first store after which it leaves, whatever its use."""
    granularity: values.Granularity = BLOCK_TOKENS
    """The tier admits whole units of so many tokens."""
    policy: values.Policy = "adaptive"
    """What leaves first when the tier is full."""


class HbmConfig(TierConfig):
    capacity: Size | None = None
    """On each GPU; 0 turns the tier off. By default 4%. It is made only where the engine leaves room for it."""
    ttl: Seconds = 300.0
    """The idle time after which a block leaves."""
    granularity: values.Granularity = SPAN_TOKENS
    """The tier admits whole units of so many tokens."""


def _default_dram() -> int:
    size = min(host.memory_limit() // 4, host.memory_available() // 2)
    return size - size % (GIB if size > GIB else 1 << 20)


def _default_disk(settings: dict[str, Any]) -> int:
    # A power of two, so that small changes in free space do not change it from one start to the next.
    size = min(512 * GIB, host.disk_room(settings.get("path", Path())) // 2)
    return 1 << (size.bit_length() - 1) if size >= values.MIN_DISK_BYTES else 0


class DramConfig(TierConfig):
    capacity: values.DramSize = Field(default_factory=_default_dram)
    """The daemon takes all of it soon after it starts."""
    ttl: Seconds = 3600.0
    """The idle time after which a block leaves."""


class DiskConfig(TierConfig):
    path: values.GivenPath = Field(default_factory=lambda: platformdirs.user_cache_path("tierstore"))
    """The store's directory."""
    capacity: values.DiskSize = Field(default_factory=_default_disk)
    """The limit on its file; 0 turns the tier off."""
    ttl: Seconds = 24 * 3600.0
    """The idle time after which a block leaves."""
    write_budget: Size | None = None
    """The bytes that may be written in a day, to spare an SSD."""


class SharedConfig(Section):
    url: values.ValkeyUrl = None
    """A Valkey, or any node of a Valkey Cluster, as "valkey://HOST:PORT". Without one the tier is off."""
    ttl: Seconds = 24 * 3600.0
    """The idle time, on every host, after which a block leaves."""
    max_age: Seconds = math.inf
    """The time since a block's first store after which it leaves, whatever its use."""
    timeout: Annotated[Seconds, Field(le=60)] = 0.5
    """How long Valkey may stay silent before that is a miss."""


class ControlConfig(Section):
    min_tokens: values.Count = 0
    """No shorter prefix hits."""
    step: values.Count = 0
    """Past the minimum, a hit grows by so many tokens at a time; 0 is a block."""
    ttl: Seconds | None = None
    """What a store asks for if it names no ttl. By default the tiers' own hold."""
    max_ttl: Seconds = 7 * 24 * 3600.0
    """The cap on a request's ttl, a named cache's, and keep_warm."""
    max_age: Seconds = math.inf
    """A max_age for every tier."""
    named_quota: Size | None = None
    """The KV that named caches may keep, before compression. By default a quarter of the last tier."""


class PricesConfig(Section):
    date: values.Text = ""
    """When these prices held."""
    model: values.Text = ""
    """The model that they are for."""
    input: Price = 1.0
    """For a million uncached tokens."""
    read: Price = 0.0
    """A token that hits, as a multiple of that."""
    write: Price = 1.0
    """A token that is stored, likewise."""
    long_write: Price | None = None
    """A token that is stored for longer than control.ttl. By default as `write`."""
    storage: Price = 0.0
    """For a million tokens kept for an hour in a named cache."""


class TenantConfig(Section):
    token: values.Token = Field(None, repr=False)
    """A token that reaches this tenant's data, and nothing else."""
    hbm: Size | None = None
    """The most that the tenant may hold on each GPU."""
    dram: Size | None = None
    """The most in DRAM."""
    disk: Size | None = None
    """The most on disk."""


class Config(Section):
    profile: str | None = None
    """A hosted API's terms and prices, as the defaults of [control] and [prices]."""
    server: ServerConfig
    hbm: HbmConfig
    dram: DramConfig
    disk: DiskConfig
    shared: SharedConfig
    control: ControlConfig
    prices: PricesConfig
    tenants: dict[str, TenantConfig]

    @model_validator(mode="after")
    def _one_holder_a_token(self) -> Self:
        tokens = [holder.token for holder in (self.server, *self.tenants.values()) if holder.token]  # type: ignore[attr-defined]
        if len(set(tokens)) < len(tokens):
            raise ValueError("tenants: each needs a token of its own, and not server.token")
        if "" in self.tenants:
            raise ValueError("tenants: a name must not be empty")
        return self

    @property
    def terms(self) -> Terms:
        control = self.control
        quotas = {name: own.model_dump(exclude={"token"}, exclude_none=True) for name, own in self.tenants.items()}
        return Terms(control.min_tokens, control.step, control.ttl or 0, control.max_ttl, control.max_age, quotas)
