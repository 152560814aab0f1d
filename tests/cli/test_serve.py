"""The daemon under a supervisor."""

import json
import os
import signal
import socket
import subprocess
import sys
from datetime import datetime

COMMAND = [sys.executable, "-m", "tierstore", "serve"]


def test_variables_alone_start_a_daemon_that_tells_systemd_and_logs_only_json(tmp_path_factory):
    place = tmp_path_factory.mktemp("run")
    environment = os.environ | {
        "TIERSTORE_SERVER_LISTEN": f"unix:{place}/sock",
        "TIERSTORE_SERVER_LOG_FORMAT": "json",
        "TIERSTORE_DRAM_CAPACITY": "8MiB",
        "TIERSTORE_DISK_PATH": str(place / 'a "b"\nc'),
        "NOTIFY_SOCKET": str(place / "notify"),
    }
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(place / "notify"))
        systemd.settimeout(120)
        with subprocess.Popen(COMMAND, **options) as daemon:
            try:
                assert systemd.recv(100) == b"READY=1"
                second = subprocess.run(COMMAND, **options)
                daemon.send_signal(signal.SIGHUP)
                entries = []
                while not entries or not entries[-1]["message"].startswith("reloaded"):
                    entries.append(json.loads(daemon.stdout.readline()))
            finally:
                daemon.terminate()
            assert (daemon.stdout.read(), daemon.wait()) == ("", 0)
    assert all(datetime.fromisoformat(entry["time"]).tzinfo and entry["level"] == "info" for entry in entries)
    assert any(entry["message"].startswith("dram: 8.0 MiB") for entry in entries)
    assert (second.returncode, json.loads(second.stdout)["level"]) == (1, "error")
