"""TensorFlow's checkpoints, V1 and V2."""
