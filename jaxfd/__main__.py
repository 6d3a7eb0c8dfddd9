"""`python -m jaxfd`."""

import sys

from jaxfd.cli import main

if __name__ == "__main__":
    sys.exit(main())
