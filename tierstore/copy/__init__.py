"""Copies between lists of memory segments, on the CPU or a GPU."""
