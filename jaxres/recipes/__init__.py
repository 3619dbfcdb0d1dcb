"""The options of a run, their defaults, and the recipe that they resolve to."""
