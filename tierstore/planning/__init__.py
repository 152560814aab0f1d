"""Replays recorded traffic through the server's own ledger, to choose its settings."""
