"""`python -m pypto.tools` is the `openpto` command."""

import sys

from pypto.tools.cli import main

sys.exit(main())
