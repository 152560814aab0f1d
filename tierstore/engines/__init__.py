"""Adapters for inference engines, each on the client's public calls."""
