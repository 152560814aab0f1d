"""Where the bytes are: the DRAM arena, the HBM pools and the disk."""
