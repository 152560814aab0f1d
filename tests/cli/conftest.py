import os
import sys
from types import SimpleNamespace

import pytest

from tierstore.cli.main import main


@pytest.fixture
def call(capsys, monkeypatch, tmp_path, tmp_path_factory):
    """Run a command in this process, which is quicker than in its own. It can find no daemon of the user's."""
    for name in [name for name in os.environ if name.startswith("TIERSTORE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tierstore", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return call
