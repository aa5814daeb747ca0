"""A dataset that has been read once: its manifest, its FFCV shards, and random access to them."""
