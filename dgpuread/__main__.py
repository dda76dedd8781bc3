"""`dgpuread` and `python -m dgpuread`."""

import signal
import sys


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # during the imports there is nothing to wind down, or to trace back
    from dgpuread import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
