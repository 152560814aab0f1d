"""The commands. Each imports what it needs when it runs, so that the light ones start quickly."""

import logging
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
config_app = typer.Typer(rich_markup_mode=None)
app.add_typer(config_app, name="config", help="Work with config files.")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML config file.")]


@app.command()
def serve(config: ConfigFile = None) -> None:
    """Run the daemon. SIGTERM or Ctrl-C flushes it to disk and stops it."""
    from tierstore.config import load_config

    settings = load_config(config)
    os.umask(0o077)
    logging.basicConfig(format="%(asctime)s tierstore: %(message)s", datefmt="%F %T")
    logging.getLogger("tierstore").setLevel(logging.INFO)
    from tierstore.server.daemon import Daemon

    # A signal may land on any thread, and Python writes to this pipe from whichever it is.
    woken, wake = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wake, False)
    daemon = Daemon(settings)
    try:
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        print("\n".join(daemon.describe()), flush=True)
        os.read(woken, 1)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the flush.
    finally:
        daemon.close()


def main() -> None:
    app()
