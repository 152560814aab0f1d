"""A daemon of one's own, in a temporary directory, for the demo, the benchmarks and the tests."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from tierstore.errors import Unavailable

_SET_PARENT_DEATH_SIGNAL = 1


class ScratchDaemon:
    """A real `tierstore serve` process. It ends with the thread that started it, and leaves the user's cache alone."""

    def __init__(self, settings: Mapping[str, Mapping[str, Any]], directory: Path | None = None) -> None:
        """`settings` are sections of the config. The disk tier goes under `directory`, by default the user's cache."""
        directory = (directory or platformdirs.user_cache_path()).absolute()  # Not /tmp, which is often in memory
        directory.mkdir(parents=True, exist_ok=True)
        self._directories = [tempfile.TemporaryDirectory(prefix="tierstore-", dir=place) for place in (directory, None)]
        self.disk, self._run = (Path(made.name) for made in self._directories)
        self.address = f"unix:{self._run / 'sock'}"
        self.log, self.config = self._run / "log", self._run / "tierstore.toml"
        self.settings = {name: dict(section) for name, section in settings.items()}
        self.settings.setdefault("server", {}).setdefault("listen", self.address)
        self.settings.setdefault("disk", {}).setdefault("path", str(self.disk))
        self.process: subprocess.Popen[str] | None = None
        self.banner: list[str] = []

    def write_config(self) -> None:
        keys = ((name, key, value) for name, section in self.settings.items() for key, value in section.items())
        lines = (f"{name}.{key} = {json.dumps(value, ensure_ascii=False)}\n" for name, key, value in keys)
        self.config.write_text("".join(lines), encoding="utf-8")

    def start(self) -> "ScratchDaemon":
        """Return when it is ready."""
        self.write_config()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tierstore", "serve", "--config", str(self.config)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={name: value for name, value in os.environ.items() if not name.startswith("TIERSTORE_")},
                process_group=0,
                preexec_fn=partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL)),
            )
        self.banner = []
        with self.process.stdout or open(os.devnull) as output:
            for line in output:
                self.banner.append(line.strip())
                if "ready, listening" in line:
                    return self
        self.stop()
        raise Unavailable(f"the daemon did not start: {''.join(self.log.read_text().strip().splitlines()[-1:])}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Return its exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(how)
        return process.wait()

    def restart(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.stop(how)
        self.start()

    def children(self) -> list[psutil.Process]:
        """Its disk processes."""
        return psutil.Process(self.process.pid).children() if self.process else []

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.process.pid), *self.children()] if self.process else []

    def __enter__(self) -> "ScratchDaemon":
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)
        for made in self._directories:
            made.cleanup()
