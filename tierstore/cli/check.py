"""`tierstore check`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tierstore.cli.options import ConfigFile, Json, read_config, report

if TYPE_CHECKING:
    from tierstore.tiers.disk.audit import Audit

app = typer.Typer(rich_markup_mode=None)


@app.command()
def check(
    directory: Annotated[Path | None, typer.Argument(help="The disk tier. By default the config's disk.path.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Verify every record of a stopped daemon's disk tier. It changes nothing, and fails if it finds damage."""
    from tierstore.cli.terminal import progress
    from tierstore.tiers.disk.audit import audit

    path = directory.expanduser() if directory else read_config(config).disk.path
    with progress() as bar:
        task = bar.add_task("records", total=None)

        def advance(so_far: "Audit") -> None:
            done = so_far.sound_records + so_far.corrupt_records
            bar.update(task, completed=done, total=so_far.records, refresh=True)

        result = audit(path, advance)
    report({"path": str(path), "ok": result.ok, **asdict(result)}, as_json, lambda _: _show(path, result))
    if not result.ok:
        raise typer.Exit(1)


def _show(path: Path, result: "Audit") -> None:
    from tierstore.config import format_size

    print(f"{path} is {'sound' if result.ok else 'damaged'}.")
    if result.failure:
        print(f"The file cannot be read to its end: {result.failure}")
    else:
        print(f"sound records: {result.sound_records:,} of {result.records:,}, {format_size(result.kv_bytes)} of KV")
    if result.corrupt_catalog_pages:
        print(f"corrupt catalog pages, whose records are lost: {result.corrupt_catalog_pages:,}")
    if not result.ok:
        print("A daemon can still start on it: what is damaged is a miss, and is replaced.")
