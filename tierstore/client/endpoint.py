"""Where a daemon is, and how a client proves itself to it."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from tierstore.address import Address, check_token, default_address

File: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str = field(repr=False)
    # The authority's certificates, the client's key and its certificate, as gRPC takes them. None is no TLS.
    tls: tuple[bytes | None, bytes | None, bytes | None] | None = field(repr=False)

    @classmethod
    def of(cls, address: str | None, token: str | None, tls_ca: File, tls_cert: File, tls_key: File) -> "Endpoint":
        """What is not given comes from the environment. Beyond loopback TLS is always on, or the token would leak."""
        place = default_address() if address is None else Address.parse(address)
        if token := token or os.environ.get("TIERSTORE_TOKEN"):
            token = check_token(token.strip() if isinstance(token, str) else token)
        given = {"CA": tls_ca, "KEY": tls_key, "CERT": tls_cert}
        ca, key, cert = (file or os.environ.get(f"TIERSTORE_TLS_{name}") for name, file in given.items())
        if place.path or (place.is_local and not (ca or key or cert)):
            return cls(place, token or "", None)
        if bool(key) != bool(cert):
            raise ValueError("mutual TLS needs both tls_cert and tls_key")
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # gRPC would not say what is wrong with a file.
            if ca:
                context.load_verify_locations(ca)
            if cert:
                context.load_cert_chain(cert, key, password="")
            return cls(place, token or "", (_read(ca), _read(key), _read(cert)))
        except OSError as error:
            raise ValueError(f"tls_ca, tls_cert and tls_key must be PEM files: {error}") from None


def _read(file: File) -> bytes | None:
    return Path(file).read_bytes() if file else None
