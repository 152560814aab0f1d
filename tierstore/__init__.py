"""A KV cache for LLM prompts, in GPU memory, host RAM and on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tierstore.errors import Unavailable

if TYPE_CHECKING:
    from tierstore.client.blocks import Blocks
    from tierstore.client.cache import Cache
    from tierstore.client.client import Client, connect
    from tierstore.client.results import Flushed, Hit, Miss, NamedCache, Usage
    from tierstore.control import Control
    from tierstore.copy.segments import Segments
    from tierstore.inprocess import embedded
    from tierstore.keys import Namespace
    from tierstore.layout import Layout

__all__ = [
    "Blocks",
    "Cache",
    "Client",
    "Control",
    "Flushed",
    "Hit",
    "Layout",
    "Miss",
    "NamedCache",
    "Namespace",
    "Segments",
    "Unavailable",
    "Usage",
    "connect",
    "embedded",
]

# Names load on first use, so that the daemon and the light commands import only what they need.
_HOMES = {
    "Blocks": "client.blocks",
    "Cache": "client.cache",
    "Client": "client.client",
    "Control": "control",
    "Flushed": "client.results",
    "Hit": "client.results",
    "Layout": "layout",
    "Miss": "client.results",
    "NamedCache": "client.results",
    "Namespace": "keys",
    "Segments": "copy.segments",
    "Usage": "client.results",
    "connect": "client.client",
    "embedded": "inprocess",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tierstore' has no attribute {name!r}")
    return getattr(import_module(f"tierstore.{_HOMES[name]}"), name)
