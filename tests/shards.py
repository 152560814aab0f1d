"""Real Valkey servers on loopback, for the tests and the shared tier's demo."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress

import valkey

from tests.data import eventually

SLOTS = 16384


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Shards:
    """One server alone, or several as a cluster."""

    def __init__(self, count, *options):
        if not shutil.which("valkey-server"):
            raise FileNotFoundError("valkey-server is not on PATH: `make valkey` fetches it")
        ports = free_ports(2 * count)
        self.ports, self._bus_ports, self._options = ports[:count], ports[count:], options
        self.url = f"valkey://127.0.0.1:{self.ports[0]}"
        self.nodes = [valkey.Valkey("127.0.0.1", port) for port in self.ports]
        self.processes = {}
        self._directory = tempfile.TemporaryDirectory(prefix="valkey-")

    def start(self, shard):
        command = [
            "setpriv",
            "--pdeathsig",
            "KILL",
            "valkey-server",
            "--bind",
            "127.0.0.1",
            "--port",
            self.ports[shard],
        ]
        command += ["--save", "", "--dir", self._directory.name, "--maxmemory-policy", "volatile-lru", *self._options]
        if len(self.ports) > 1:
            command += ["--cluster-enabled", "yes", "--cluster-port", self._bus_ports[shard]]
            command += ["--cluster-config-file", f"{shard}.conf", "--cluster-require-full-coverage", "no"]
        self.processes[shard] = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)

        def answers():
            with suppress(valkey.ConnectionError):
                return self.nodes[shard].ping()

        eventually(answers)

    def kill(self, shard):
        process = self.processes.pop(shard)
        process.kill()
        process.wait()

    def records(self):
        """The node and name of each."""
        return [(node, name) for node in self.nodes for name in node.keys("tierstore:1:*:*")]

    def __enter__(self):
        with ExitStack() as stack:
            stack.push(self)
            count = len(self.ports)
            for shard, node in enumerate(self.nodes):
                self.start(shard)
                if count > 1:
                    slots = SLOTS * shard // count, SLOTS * (shard + 1) // count - 1
                    node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
                    node.execute_command("CLUSTER", "MEET", "127.0.0.1", self.ports[0], self._bus_ports[0])
            for node in self.nodes if count > 1 else ():
                wanted = {b"cluster_state:ok", b"cluster_slots_ok:%d" % SLOTS}
                eventually(
                    lambda node=node, wanted=wanted: wanted <= set(node.execute_command("CLUSTER", "INFO").split())
                )
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for shard in list(self.processes):
            self.kill(shard)
        self._directory.cleanup()
