"""Takes new settings without losing the cache."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from tierstore.config import Config, plain
from tierstore.config.sections import Section
from tierstore.server.access import Access
from tierstore.server.state import State
from tierstore.server.warmer import Warmer
from tierstore.wire import tierstore_pb2 as pb

log = logging.getLogger("tierstore")

_FIXED_AT_START = {
    "server": (
        "listen",
        "http",
        "log_format",
        "tls_cert",
        "tls_key",
        "tls_client_ca",
        "trusted_users",
        "trusted_groups",
    ),
    "hbm": ("capacity",),
    "dram": ("capacity",),
    "disk": ("capacity", "path"),
    "shared": ("url", "timeout"),
}


class Reloader:
    """`_lock` lets one reload run at a time."""

    def __init__(self, state: State, access: Access, warmer: Warmer, read: Callable[[], Config] | None) -> None:
        self._state, self._access, self._warmer, self._read = state, access, warmer, read
        self._first = state.config
        self._lock = threading.Lock()

    def settings(self, request: pb.SettingsRequest) -> pb.SettingsReply:
        reply = pb.SettingsReply()
        with self._lock:
            if request.reload:
                self._reload(reply)
            reply.json = json.dumps(plain(self._state.config))
        return reply

    def _reload(self, reply: pb.SettingsReply) -> None:
        if not self._read:
            raise ValueError("this store was not started from a config file")
        try:
            config = self._read()
        except ValueError as error:
            log.error("the settings stay as they were: %s", error)
            raise
        for name, keys in _FIXED_AT_START.items():
            first, section = getattr(self._first, name), getattr(config, name)
            # A default may follow free memory or disk space, and that is no change.
            given = [key for key in keys if key in first.model_fields_set | section.model_fields_set]
            reply.need_restart.extend(f"{name}.{key}" for key in given if getattr(first, key) != getattr(section, key))
            config = config.model_copy(update={name: section.model_copy(update={k: getattr(first, k) for k in keys})})
        with self._state.change() as ledger:
            old, new = _flat(self._state.config), _flat(config)
            reply.changed.extend(sorted(key for key in old | new if old.get(key) != new.get(key)))
            self._state.config = config
            ledger.follow({"hbm": config.hbm, "dram": config.dram, "disk": config.disk}, config.terms)
            ledger.trim()
            self._warmer.hurry()
            self._access.follow(config)
        log.info("reloaded: %s", ", ".join(reply.changed) or "nothing changed")
        if reply.need_restart:
            log.warning("these need a restart: %s", ", ".join(reply.need_restart))


def _flat(value: Any, place: str = "") -> dict[str, Any]:
    if not isinstance(value, Section | dict):
        return {place[1:]: value}
    return {key: leaf for name, item in dict(value).items() for key, leaf in _flat(item, f"{place}.{name}").items()}
