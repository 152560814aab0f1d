"""The disk tier: compressed, checksummed records in LMDB, read and written by child processes."""
