"""From a dataset as downloaded to a step's crops: `sources`, then `shards`, then samples, streams and `views`."""
