"""What the counters suggest that an operator should change."""

from collections.abc import Iterator

from tierstore.core.ledger import Ledger

_ENOUGH = 20  # Fewer misses than this say nothing
_NOTABLE = 0.1
_SENTENCES = {
    "near_ttl": "expired within twice {ttl}: double it",
    "evicted": "were evicted before they were wanted again: raise {last}.capacity, or the tenant's quota",
    "dropped": "were dropped on the way to the disk: raise dram.capacity or disk.write_budget, or use a faster disk",
    "unavailable": "were held but could not be read in time: DRAM is full of leases, or the disk is slow",
    "too_short": "were too short: lower control.min_tokens or the granularity, if either is set",
}


def advise(ledger: Ledger) -> Iterator[str]:
    counters, last = ledger.counters, ledger.last.name
    misses = counters.misses.total()
    if misses < _ENOUGH:
        return
    ttl = "control.ttl" if ledger.terms.ttl else f"{last}.ttl"
    counts = {"near_ttl": counters.near_ttl_misses, **counters.misses}
    for reason, sentence in _SENTENCES.items():
        if counts[reason] >= _NOTABLE * misses:
            yield f"{counts[reason] / misses:.0%} of misses {sentence.format(ttl=ttl, last=last)}"
    if counters.misses["corrupt"]:
        yield f"{counters.misses['corrupt']:,} misses met a corrupt record: run `tierstore check`, and test the disk"
    if counters.stored_tokens > 4 * counters.hit_tokens and counters.first_block_misses > 0.8 * counters.requests:
        yield (
            "writes far exceed reads, and prompts rarely match their first block: "
            "look for a timestamp or an id at the start of the system prompt"
        )
