"""`tierstore serve`."""

import logging
import os
import resource
import signal
from collections.abc import Callable

from tierstore.config import Config
from tierstore.server.daemon import Daemon


def run(config: Config, read_config: Callable[[], Config]) -> None:
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Every client thread has a socket.
    logging.basicConfig(format="%(asctime)s tierstore: %(message)s", datefmt="%F %T")
    logging.getLogger("tierstore").setLevel(logging.INFO)
    # A signal may land on any thread. Python writes to this pipe from whichever it is.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    daemon = Daemon(config, read_config)
    try:
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        print("\n".join(daemon.describe()), flush=True)
        os.read(woken, 1)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the flush.
    finally:
        daemon.close()
