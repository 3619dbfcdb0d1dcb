"""The public calls. They resolve SOURCE and DATA, and compose the folders below."""
