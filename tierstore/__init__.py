"""A KV cache for LLM prompts, in GPU memory, host RAM and on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tierstore.errors import Unavailable

if TYPE_CHECKING:
    from tierstore.client.blocks import Blocks, Hit
    from tierstore.client.cache import Cache
    from tierstore.client.client import Client, Flushed, connect
    from tierstore.copy.segments import Segments
    from tierstore.inprocess import embedded
    from tierstore.keys import Namespace
    from tierstore.layout import Layout

__all__ = [
    "Blocks",
    "Cache",
    "Client",
    "Flushed",
    "Hit",
    "Layout",
    "Namespace",
    "Segments",
    "Unavailable",
    "connect",
    "embedded",
]

# Names load on first use, so that the daemon and the light commands import only what they need.
_HOMES = {
    "Blocks": "client.blocks",
    "Cache": "client.cache",
    "Client": "client.client",
    "Flushed": "client.client",
    "Hit": "client.blocks",
    "Layout": "layout",
    "Namespace": "keys",
    "Segments": "copy.segments",
    "connect": "client.client",
    "embedded": "inprocess",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tierstore' has no attribute {name!r}")
    return getattr(import_module(f"tierstore.{_HOMES[name]}"), name)
