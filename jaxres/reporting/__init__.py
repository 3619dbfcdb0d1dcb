"""Showing what happened: logs, the review of a model, the HTML page, and files of predictions."""
