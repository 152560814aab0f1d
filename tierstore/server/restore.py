"""Fills the ledger from the disk's catalog when the daemon starts."""

import logging
from contextlib import suppress

import numpy as np

from tierstore.core.ledger import Ledger
from tierstore.core.owners import Owner
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.disk.format import Catalog, keep

log = logging.getLogger("tierstore")


def restore(ledger: Ledger, catalog: Catalog, directory: Directory) -> None:
    """Take in the records of each namespace's latest epoch, unless it was cleared since, and delete the rest."""
    cleared, entries = directory.cleared(), catalog.entries
    by_epoch = sorted(catalog.namespaces.items(), key=lambda item: item[1][1])
    latest = {namespace.id: Owner(namespace, number, epoch) for number, (namespace, epoch) in by_epoch}
    for owner in latest.values():
        if all(owner.epoch > cleared.get(name, 0) for name in owner.names):
            ledger.owners.add(owner)
    ledger.owners.last_number = max([0, *catalog.numbers, *catalog.namespaces])
    epochs = (owner.epoch for owner in latest.values())
    ledger.resume_at(max([int(entries["used"].max(initial=0)), *epochs]))

    valid = np.ones(len(entries), np.bool_)
    if void := catalog.numbers - ledger.owners.by_number.keys():
        valid = ~np.isin(entries["namespace"], list(void))
    ledger.backlog.delete(np.concatenate([catalog.lost, catalog.rows[~valid]]))
    ledger.restore(catalog.rows[valid], keep(entries, valid))
    if len(catalog.lost) or catalog.numbers - catalog.namespaces.keys():
        ledger.counters.disk_errors += 1
        log.error("part of the disk tier's catalog failed its checksum, and the records that it lists are lost")
    with suppress(OSError):  # A spare mark does no harm.
        directory.keep_marks({name for owner in latest.values() for name in owner.names}, ledger.now())
