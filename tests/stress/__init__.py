"""Real daemons and client processes under faults, with every loaded byte checked."""
