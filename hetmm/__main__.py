"""`python -m hetmm`, the same as the `hetmm` command."""

import sys

from hetmm.cli import main

if __name__ == "__main__":
    sys.exit(main())
