import sys

from segbench_lib.cli import main

sys.exit(main())
