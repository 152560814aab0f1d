"""`tierstore serve`: the daemon as a process, with its signals and its log."""

import json
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from tierstore.config import Config
from tierstore.wire import tierstore_pb2 as pb

log = logging.getLogger("tierstore")


def run(read_config: Callable[[], Config]) -> None:
    # A signal may land on any thread. Python writes its number to this pipe from whichever it is.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGHUP, lambda *_: None)  # One that comes during the start waits in the pipe.
    config = read_config()
    as_json = config.server.log_format == "json"
    _start_log(as_json)
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Every client thread has a socket.

    from tierstore.server.daemon import Daemon  # Slow to import, so a bad config is refused before it

    try:
        daemon = Daemon(config, read_config)
    except (ValueError, OSError) as error:
        if not as_json:
            raise
        log.error("%s", error)
        sys.exit(1)
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        for line in daemon.describe():
            print(_Json().format(logging.makeLogRecord({"msg": line, "levelname": "INFO"})) if as_json else line)
        sys.stdout.flush()
        _tell_systemd(b"READY=1")
        while os.read(woken, 1)[0] == signal.SIGHUP:
            with suppress(ValueError):  # The reload has logged it.
                daemon.store.service.settings(pb.SettingsRequest(reload=True))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the flush.
    finally:
        daemon.close()


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def _start_log(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else logging.Formatter("%(asctime)s tierstore: %(message)s", "%F %T"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    logging.getLogger("grpc._common").disabled = True  # Or any peer could log a traceback with each garbled message


def _tell_systemd(state: bytes) -> None:
    """As sd_notify(3), so that a unit which comes after this one finds the daemon listening."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state, "\0" + path[1:] if path.startswith("@") else path)
