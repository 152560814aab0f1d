"""`tierstore bench`: the latency and bandwidth of each tier, through the public client and a separate daemon."""
