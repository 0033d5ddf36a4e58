"""`python -m structops`: the command line, for when its script is not on the `PATH`."""

import sys

from structops._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
