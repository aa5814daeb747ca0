"""Submit a run or a sweep to Slurm: the same as `ucl-dist submit`."""

import sys

from ucl_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["submit", *sys.argv[1:]]))
