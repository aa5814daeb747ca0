"""Scoring an encoder: kNN, probes and the summaries of an accuracy matrix."""
