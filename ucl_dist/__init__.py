"""Unsupervised continual learning: the same experiment on one device or on many nodes."""

__version__ = "0.1.0"
