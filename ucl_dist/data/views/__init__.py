"""Augmented crops, made in batches on the training device."""
