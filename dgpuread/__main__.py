"""`python -m dgpuread`."""

import sys

from dgpuread.cli import main

if __name__ == "__main__":
    sys.exit(main())
