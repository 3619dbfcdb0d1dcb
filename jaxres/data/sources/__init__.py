"""Where images and labels are kept: folders, lists, tables, TFDS and Python objects."""
