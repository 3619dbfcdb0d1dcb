"""Everything that makes a loop survive: identity, checkpoints, signals and several hosts."""
