"""The daemon: it answers calls, and moves blocks between tiers."""
