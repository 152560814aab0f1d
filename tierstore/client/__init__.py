"""The client: it derives keys, and copies KV to and from the daemon."""
