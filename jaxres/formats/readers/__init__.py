"""Readers. Each module has `recognises(start)`, for a file's first bytes, and `read(path)`."""
