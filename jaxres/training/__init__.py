"""The loop, the step and the evaluation. They need no run folder."""
