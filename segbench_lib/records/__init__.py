"""The files in `executed/<profile>/`. docs/formats.md describes them.

schema, sweep, tuning, published    what each kind of record holds
store                               reading and writing them
cache                               their keys, which rest on `notebooks` and `model_code`
importing, share, redact            records from other machines, a report's evidence, and what stays private
method, trials                      constants and sums on which the measuring code and the report must agree
"""

from segbench_lib.records.schema import Result
from segbench_lib.records.store import read_result

__all__ = ["Result", "read_result"]
