"""Versioned result files. docs/formats.md describes them."""

from segbench_lib.records._folder import read_result
from segbench_lib.records._result import Result

__all__ = ["Result", "read_result"]
