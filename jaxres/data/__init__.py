"""Labelled images: finding, decoding, augmenting and batching them."""
