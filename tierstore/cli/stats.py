"""`tierstore stats`."""

from pathlib import Path
from typing import Any

from tierstore.cli.terminal import print_table
from tierstore.client.client import connect
from tierstore.config import format_size, load_config


def read(address: str | None, token: str | None, config: Path | None) -> dict[str, Any]:
    if config:
        server = load_config(config).server
        address, token = address or str(server.listen[0]), token or server.token
    with connect(address, token=token) as client:
        return client.stats()


def show(stats: dict[str, Any]) -> None:
    counts = ("tokens", "hit_tokens", "evicted_blocks", "expired_blocks")
    rows = [
        (
            name,
            format_size(tier["used_bytes"]),
            format_size(tier["capacity_bytes"]),
            f"{tier['kv_bytes'] / tier['used_bytes']:.2f}×" if name == "disk" and tier["used_bytes"] else "",
            *(f"{tier[count]:,}" for count in counts),
        )
        for name, tier in stats["tiers"].items()
    ]
    print_table(["tier", "used", "capacity", "compression", *(count.replace("_", " ") for count in counts)], rows)
    asked = stats["hit_tokens"] + stats["miss_tokens"]
    print(f"\nup {stats['uptime_seconds']:,.0f} s; namespaces: {stats['namespaces']:,}")
    print(f"loads: {stats['hit_tokens']:,} of {asked:,} tokens hit ({stats['hit_tokens'] / max(1, asked):.1%})")
    print(f"stores: {stats['stored_tokens']:,} new tokens; {stats['unwritten_blocks']:,} blocks wait for the disk")
    print(
        f"faults: {stats['dropped_tokens']:,} tokens dropped before the disk, "
        f"{stats['corrupt_blocks']:,} corrupt blocks, {stats['disk_errors']:,} disk errors"
    )
