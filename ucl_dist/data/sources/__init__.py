"""Datasets as they are downloaded: listing, fetching and decoding their images."""
