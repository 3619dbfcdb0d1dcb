"""What Flax programs save: msgpack files and Orbax checkpoints."""
