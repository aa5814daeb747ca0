"""Build a dataset's FFCV shards: the same as `ucl-dist build`."""

import sys

from ucl_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))
