"""What is held, where, and for how long: no bytes, no I/O, the clock injected."""
