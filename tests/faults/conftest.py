import shlex
import subprocess
from pathlib import Path

import pytest


class Volume:
    """A small tmpfs in a mount namespace of its own, which only `path` leads to. It goes with its shell."""

    def __init__(self, shell, point):
        self._shell, self._point = shell, shlex.quote(str(point))
        self.path = Path(f"/proc/{shell.pid}/root{point}")

    def mount(self, arguments):
        """Say whether it worked."""
        print(f"mount {arguments.replace('HERE', self._point)}; echo $?", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline() == "0\n"

    def make_read_only(self):
        """Files that are open stay writable."""
        assert self.mount("--bind HERE HERE")
        assert self.mount("-o remount,bind,ro HERE")


@pytest.fixture
def volume(tmp_path):
    """8 MiB."""
    if subprocess.run("unshare -Urm true", shell=True, capture_output=True).returncode:
        pytest.skip("a file system of one's own needs user namespaces, which this machine does not allow")
    (point := tmp_path / "volume").mkdir()
    with subprocess.Popen(["unshare", "-Urm", "sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        volume = Volume(shell, point)
        if not volume.mount("-t tmpfs -o size=8m tmpfs HERE"):
            pytest.skip("this machine does not allow a mount in a user namespace")
        try:
            yield volume
        finally:
            shell.kill()  # A forked child may have its standard input open.
