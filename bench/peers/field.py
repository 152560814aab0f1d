"""The players of one row, as the conductor sees them."""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from bench.peers.player import die_with_parent
from bench.peers.work import Work

HOME = Path("build/peers").absolute()
Entry = tuple[str, dict[str, Any]]  # A player's class, as `module.Name` under players/, and its options


class Remote:
    def __init__(self, name: str, entry: Entry, work: Work, directory: Path) -> None:
        own = Path(f".venv-{entry[0].partition('.')[0]}/bin/python")
        self._name, self._log = name, HOME / f"{name}.log"
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [own.absolute() if own.exists() else sys.executable, "-m", "bench.peers.player", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        self._channel = Connection(ours.detach())
        self.ask(entry[0], work, directory, entry[1])

    def ask(self, *call: Any) -> None:
        self._channel.send(call)

    def answer(self) -> Any:
        try:
            return self._channel.recv()
        except (EOFError, OSError):
            sys.exit(f"{self._name} failed: see {self._log}")

    def __call__(self, *call: Any) -> Any:
        self.ask(*call)
        return self.answer()

    def close(self) -> None:
        with suppress(OSError):
            self.ask()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()


@contextmanager
def field(work: Work, entries: dict[str, Entry]) -> Iterator[dict[str, Remote]]:
    with ExitStack() as stack:
        players = {}
        for name, entry in entries.items():
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=HOME)))
            players[name] = Remote(name, entry, work, directory)
            stack.callback(players[name].close)
        for player in players.values():
            player.answer()
        settle()
        yield players


def settle() -> None:
    """Wait, for five seconds at most, for the players' background work to end."""
    for _ in range(50):
        if psutil.cpu_percent(0.1) < 15:
            break


def take_turns(players: dict[str, Remote], calls: list[str], rounds: int, *, cold: bool = False) -> dict[str, Any]:
    """The median seconds of each call by each player. The order rotates, and the first two rounds are left out."""
    names, times = list(players), {call: {name: [] for name in players} for call in calls}
    for turn in range(2 + rounds):
        for call in calls:
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                if cold:
                    players[name]("chill")
                time.sleep(0.01)  # OpenMP's threads spin for a while after the last player's call.
                times[call][name].append(players[name]("time", call))
    return {call: {name: statistics.median(all[2:]) for name, all in by.items()} for call, by in times.items()}
