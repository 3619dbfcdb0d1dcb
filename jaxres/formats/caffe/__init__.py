"""Caffe's weights, definitions and mean images."""
