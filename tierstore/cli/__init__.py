"""The `tierstore` command."""
