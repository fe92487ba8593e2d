"""segbench: compare accelerators on semantic segmentation.

The public surface is each package's `__all__`, listed in docs/architecture.md. Whatever else a package exports is for
its neighbours, and private. Nothing heavy is imported here, so that the command line starts at once and a Gaudi's mode
can be set before torch loads.
"""

from segbench_lib.errors import InputError, RunError

__version__ = "0.2.0"
__all__ = ["InputError", "RunError", "__version__"]
