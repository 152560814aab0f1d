"""Who is calling, and what they may do. A caller is the admin, given as None, or a tenant, given by name."""

import hashlib
import os
from typing import Any

from tierstore.config import Config

MIN_TENANT_BLOCK_BYTES = 512  # Or the index, which no quota counts, could outgrow the blocks

# Where each call that a tenant may make names its tenant. Every other call is the admin's.
_TENANT_FIELD = {
    **dict.fromkeys(("lookup", "prefetch", "announce", "touch"), ("namespace",)),
    **dict.fromkeys(("load", "store", "evict", "keep_warm", "create_named"), ("prefix", "namespace")),
    **dict.fromkeys(("clear", "clear_selected", "namespaces", "list_named", "extend_named", "delete_named"), ()),
}


class Stranger(Exception):
    """The token is missing or wrong."""


class Denied(ValueError):
    """A tenant asked for what is not its own."""


class Access:
    """`follow` replaces each table whole, so readers need no lock."""

    def __init__(self, config: Config) -> None:
        self.own_token: str | None = None  # The one that the daemon made, for a config that has none
        self.follow(config)

    def follow(self, config: Config) -> None:
        tokens: list[tuple[str | None, str | None]] = [(config.server.token or self.own_token, None)]
        tokens += [(tenant.token, name) for name, tenant in config.tenants.items()]
        self._callers = {_digest(token): caller for token, caller in tokens if token}
        self._users, self._groups = {os.geteuid(), *config.server.trusted_users}, set(config.server.trusted_groups)

    def trusts(self, user: int, groups: set[int]) -> bool:
        return user in self._users or not self._groups.isdisjoint(groups)

    def caller(self, token: str, *, trusted: bool = False) -> str | None:
        """A trusted peer needs no token, but is held to one that it gives: a tenant's typo must not make an admin."""
        if trusted and not (token and self._callers):
            return None
        try:
            return self._callers[_digest(token)]
        except KeyError:
            raise Stranger("the token is missing or wrong") from None


def _digest(token: str) -> bytes:
    """Tokens are compared by hash, so the time that it takes says nothing about them."""
    return hashlib.sha256(token.encode()).digest()


def confine(tenant: str | None, call: str, request: Any) -> None:
    """Make a tenant's request name that tenant, or raise Denied."""
    if tenant is None or call == "hello":
        return
    if call not in _TENANT_FIELD:
        raise Denied(f"{call} is for the admin, and this token is a tenant's")
    for field in _TENANT_FIELD[call]:
        request = getattr(request, field)
    if request.tenant not in ("", tenant):
        raise Denied(f"this token is for tenant {tenant!r}, and no other")
    if call == "store" and request.block_bytes < MIN_TENANT_BLOCK_BYTES:
        raise Denied(f"a tenant's blocks must have at least {MIN_TENANT_BLOCK_BYTES} bytes")
    request.tenant = tenant
