"""Search strategies and the evaluator, over an objective that is passed in."""

from segbench_lib.tuning._search import Search

__all__ = ["Search"]
