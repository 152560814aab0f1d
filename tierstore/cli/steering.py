"""The commands that list and change what a running daemon holds."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from tierstore.cli.options import Json, Target, report, with_daemon

app = typer.Typer(rich_markup_mode=None)
named = typer.Typer(rich_markup_mode=None)
app.add_typer(named, name="named", help="List, extend and delete named caches.")

Model = Annotated[str | None, typer.Option(help="Only this model's.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
Name = Annotated[str, typer.Argument(help="The cache's name.")]
Holder = Annotated[str, typer.Option("--tenant", help="The tenant whose name it is.")]

_PATIENT_SECONDS = 60  # These calls may go through the whole index.


@app.command()
@with_daemon
def reload(daemon: Target, as_json: Json = False) -> None:
    """Have the daemon read its config file again, and keep its cache. A bad file changes nothing."""

    def show(keys: dict[str, list[str]]) -> None:
        print(f"changed: {', '.join(keys['changed']) or 'nothing'}")
        if keys["need_restart"]:
            print(f"not until a restart: {', '.join(keys['need_restart'])}")

    with daemon.connect(_PATIENT_SECONDS) as client:
        report(client.reload(), as_json, show)


@app.command()
@with_daemon
def namespaces(
    daemon: Target,
    model: Model = None,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, max=1 << 16, help="The most to list.")] = 100,
    as_json: Json = False,
) -> None:
    """List what is held, the busiest first. Engines share KV only if every field is the same."""
    with daemon.connect(_PATIENT_SECONDS) as client:
        report(client.namespaces(model, tenant=tenant, limit=limit), as_json, _show_namespaces)


def _show_namespaces(reply: dict[str, Any]) -> None:
    from tierstore.cli.terminal import printable
    from tierstore.config import format_size

    for each in reply["namespaces"]:
        held = (
            f"{n:,} tokens ({format_size(each['bytes'][tier])}) in {tier}" for tier, n in each["tokens"].items() if n
        )
        fields = each["namespace"] | {
            "held": ", ".join(held) or "nothing",
            "hit": f"{each['hit_tokens']:,} of {each['hit_tokens'] + each['miss_tokens']:,} tokens",
        }
        print("".join(f"{name:13} {printable(str(value))}".rstrip() + "\n" for name, value in fields.items()))
    print(f"{len(reply['namespaces']):,} of {reply['total']:,} namespaces")


@app.command()
@with_daemon
def clear(daemon: Target, model: Model = None, tenant: Tenant = None, as_json: Json = False) -> None:
    """Remove all that is held for a model, a tenant, or one tenant's model, from every tier and for good."""
    if not (model or tenant):  # An unset shell variable must not select everyone who has no tenant.
        raise ValueError("give --model, --tenant or both; `tierstore namespaces` lists them")
    with daemon.connect(_PATIENT_SECONDS) as client:
        tokens = client.clear(model, tenant=tenant).tokens
    hint = "" if tokens else ": `tierstore namespaces` lists what is held"
    report({"tokens": tokens}, as_json, lambda _: print(f"cleared {tokens:,} tokens{hint}"))


@named.command("list")
@with_daemon
def list_named(daemon: Target, model: Model = None, tenant: Tenant = None, as_json: Json = False) -> None:
    """List named caches."""
    with daemon.connect(_PATIENT_SECONDS) as client:
        report(list(map(asdict, client.list_named(model, tenant=tenant))), as_json, _show_named)


@named.command()
@with_daemon
def extend(
    daemon: Target,
    name: Name,
    ttl: Annotated[str, typer.Argument(help='Seconds, or a time such as "90m" or "7d".')],
    tenant: Holder = "",
    as_json: Json = False,
) -> None:
    """Have a named cache expire so long from now."""
    with daemon.connect() as client:
        report(asdict(client.extend_named(name, ttl, tenant=tenant)), as_json, lambda cache: _show_named([cache]))


@named.command()
@with_daemon
def delete(daemon: Target, name: Name, tenant: Holder = "", as_json: Json = False) -> None:
    """Remove a name. Its blocks go on under their own ttl."""
    with daemon.connect() as client:
        cache = client.delete_named(name, tenant=tenant)
    report(asdict(cache), as_json, lambda _: print(f"deleted {name!r}, which kept {cache.tokens:,} tokens"))


def _show_named(caches: list[dict[str, Any]]) -> None:
    from tierstore.cli.terminal import format_duration, print_table
    from tierstore.config import format_size

    rows = [
        (
            *(cache[field] for field in ("name", "tenant", "model")),
            f"{cache['tokens']:,}",
            format_size(cache["bytes"]),
            format_duration(cache["expires_in_seconds"]),
        )
        for cache in caches
    ]
    if rows:
        print_table(["name", "tenant", "model", "tokens", "size", "expires in"], rows, left=3)
    else:
        print("no named caches")
