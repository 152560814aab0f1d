"""The store behind its listeners."""

import os
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import grpc

from tierstore.address import Address, runtime_directory
from tierstore.config import Config
from tierstore.config.sections import ServerConfig
from tierstore.errors import Unavailable
from tierstore.locks import lock_file
from tierstore.server.health import add_standard_services
from tierstore.server.rpc import make_server
from tierstore.server.store import Store
from tierstore.server.web import WebServer


class Daemon:
    """Serves until `close`. Create it under a umask of 077, which is all that guards gRPC's Unix socket."""

    def __init__(self, config: Config, read_config: Callable[[], Config] | None = None) -> None:
        self.addresses: list[Address] = []  # With the ports that were chosen, where the config has port 0
        self._notes: list[str] = []
        unix = [address for address in config.server.listen if address.path]
        tcp = [address for address in config.server.listen if not address.path]
        credentials = _credentials(config.server)
        trusting = bool(config.server.trusted_users or config.server.trusted_groups)
        with ExitStack() as stack:
            # Over TCP alone, clients on this host still learn of an arena socket, and get shared memory.
            local = unix or [Address(runtime_directory() / f"tcp-{tcp[0].host}-{tcp[0].port or os.getpid()}")]
            for address in local:
                stack.callback(os.close, _claim(address, 0o711 if trusting else 0o700))
            self.store = Store(config, read_config=read_config)
            stack.callback(self.store.close)
            for address in local:
                self.store.arena_server.listen(address.arena_socket)
            self.store.service.arena_socket = str(local[0].arena_socket)
            if not config.server.token and (tcp or config.server.http):
                self.store.service.access.own_token = self._own_token()
                self.store.service.access.follow(config)
            self._serve_grpc(unix, None, stack)
            self._serve_grpc(tcp, credentials, stack)
            if config.server.http:
                self._serve_http(config.server.http, stack)
            self._stack = stack.pop_all()

    def _serve_grpc(self, addresses: list[Address], tls: grpc.ServerCredentials | None, stack: ExitStack) -> None:
        if addresses:
            server = make_server(self.store.service, trusted=bool(addresses[0].path))
            add_standard_services(server, self.store.service.state)
            for address in addresses:
                try:
                    if not address.path:
                        _probe(address)
                    port = server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
                except (OSError, RuntimeError) as error:
                    raise Unavailable(f"cannot listen on {address}: {error}") from None
                self.addresses.append(address if address.path else Address(host=address.host, port=port))
            server.start()
            stack.callback(lambda: server.stop(None).wait(2))

    def _serve_http(self, address: Address, stack: ExitStack) -> None:
        try:
            server = WebServer(address, self.store.service)
        except OSError as error:
            raise Unavailable(f"cannot serve server.http on {address}: {error}") from None
        stack.callback(server.close)
        root = f"http://{address.host}:{server.socket.getsockname()[1]}/"
        self._notes += [f"metrics: {root}metrics", f"dashboard: {root}"]

    def _own_token(self) -> str:
        """A token for the daemon's owner, kept so that clients can go on using it after a restart."""
        path = runtime_directory() / "token"
        if not path.exists() or not path.read_text().strip():
            path.touch(mode=0o600)
            path.write_text(secrets.token_urlsafe(32))
        self._notes.append(f"admin token: in {path}")
        return path.read_text().strip()

    def describe(self) -> list[str]:
        return [*self.store.describe(), *self._notes, f"ready, listening on {', '.join(map(str, self.addresses))}"]

    def close(self) -> None:
        self._stack.close()


def _credentials(server: ServerConfig) -> grpc.ServerCredentials | None:
    """Python reads the files first, because gRPC does not say what is wrong with them."""
    if not (server.tls_cert and server.tls_key):
        return None
    context, authority = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.tls_client_ca
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        raise ValueError(f"server.tls_*: these must be PEM files, with the certificate's own key: {error}") from None
    pair = server.tls_key.read_bytes(), server.tls_cert.read_bytes()
    return grpc.ssl_server_credentials([pair], authority.read_bytes() if authority else None, bool(authority))


def _claim(address: Address, directory_mode: int) -> int:
    """Lock a socket's path, and remove what a dead daemon left there. gRPC would take it over from a live one."""
    try:
        lock = Path(f"{address.path}.lock")
        for missing in [folder for folder in reversed(lock.parents) if not folder.exists()]:
            missing.mkdir(exist_ok=True)
            missing.chmod(directory_mode)
        if (descriptor := lock_file(lock)) is None:
            raise Unavailable(f"a daemon is already listening on {address}")
        for path in filter(None, (address.path, address.arena_socket)):
            if path.exists() and not path.is_socket():
                os.close(descriptor)
                raise Unavailable(f"cannot listen on {address}: {path} exists, and is not a socket")
            path.unlink(missing_ok=True)
    except Unavailable:
        raise
    except OSError as error:
        raise Unavailable(f"cannot listen on {address}: {error.strerror}") from None
    return descriptor


def _probe(address: Address) -> None:
    """Raise the reason why a port cannot be bound. gRPC only logs it."""
    family, *_, place = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)[0]
    socket.create_server(place, family=family).close()
