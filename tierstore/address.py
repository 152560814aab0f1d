"""Where a daemon listens."""

import ipaddress
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tierstore.errors import Unavailable

ARENA_SUFFIX = ".arena"
MAX_SOCKET_PATH = 107 - len(ARENA_SUFFIX)


@dataclass(frozen=True)
class Address:
    """A Unix socket's path, or a TCP host and port."""

    path: Path | None = None
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: object) -> "Address":
        if isinstance(text, str):
            if unix := re.fullmatch(r"unix:(?://(?=/))?([^\0]+)", text.strip()):
                path = Path(os.path.abspath(os.path.expanduser(unix[1])))
                if len(bytes(path)) > MAX_SOCKET_PATH:
                    raise ValueError(f"socket path {str(path)!r} is longer than the limit of {MAX_SOCKET_PATH} bytes")
                return cls(path=path)
            tcp = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", text.strip(), re.ASCII)
            if tcp and int(tcp[2]) < 1 << 16:
                return cls(host=tcp[1], port=int(tcp[2]))
        raise ValueError(f'address {text!r} is neither "unix:PATH" nor "HOST:PORT" with a port up to 65535')

    def __str__(self) -> str:
        return f"unix:{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether its traffic stays on this host."""
        try:
            return bool(self.path) or ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def arena_socket(self) -> Path:
        """Beside a Unix socket."""
        return Path(f"{self.path}{ARENA_SUFFIX}")


def runtime_directory() -> Path:
    """The user's private directory for sockets. It is made if need be, and refused if someone else could control it."""
    base = os.environ.get("XDG_RUNTIME_DIR")
    path = Path(base, "tierstore") if base else Path(tempfile.gettempdir(), f"tierstore-{os.geteuid()}")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
    except OSError as error:
        raise Unavailable(f"cannot make {path} ({error.strerror}): set TIERSTORE_ADDRESS") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise Unavailable(f"{path} is not this user's private directory: remove it, or set TIERSTORE_ADDRESS")
    return path


def default_address() -> Address:
    return Address.parse(os.environ.get("TIERSTORE_ADDRESS") or f"unix:{runtime_directory() / 'sock'}")


def check_token(token: object) -> str:
    """A token travels as an HTTP/2 header, which takes printable ASCII only."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ValueError("a token must be 1 to 1,024 printable ASCII characters, without spaces")
    return token
