import sys

from ucl_dist.cli import main

sys.exit(main())
