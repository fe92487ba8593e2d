"""`python -m segbench_lib` is the `segbench` command."""

import sys

from segbench_lib.cli import main

sys.exit(main())
