"""The camera probes of screenings, as a table and pooled for each entrant."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.analysis._pooling import Taints, grouped
from segbench_lib.analysis._read import frame
from segbench_lib.records import LEAST_QUERIES, Measured

ASKED = ["frame_size", "fps", "deadline_ms", "cameras"]
_OF_OTHER_PROBES = ("disturbed", "unsteady")


def cameras(records: Sequence[Measured]) -> pd.DataFrame:
    """A row for each launch, with its trial at the profile's count of cameras."""
    rows = (
        {"record": number, "frame_size": f"{probe.height}x{probe.width}", "most_cameras": probe.most_cameras}
        | probe.model_dump(include={"fps", "deadline_ms"})
        | probe.trials[0].model_dump()
        | {"disturbed": bool(probe.load and probe.load.disturbed)}
        for number, record in enumerate(records)
        if (probe := getattr(record, "cameras", None))
    )
    return frame(rows, "record", *ASKED)


def pooled(probes: pd.DataFrame, results: pd.DataFrame, taints: Taints) -> list[dict[str, Any]]:
    """Disturbed launches give way to quiet ones."""
    rows = []
    probes = probes.merge(results[["record", "card_usd_per_hour", "contender", "barred"]])
    for launches in grouped(probes, ["entrant", *ASKED]).values():
        used = [launch for launch in launches if not launch["disturbed"]] or launches
        first, found = used[0], pd.DataFrame(used)
        latencies_ms, most = np.concatenate(found.latencies_ms), int(statistics.median_low(found.most_cameras))
        figures = {
            **{
                f"p{percent}_ms": np.percentile(latencies_ms, percent) if len(latencies_ms) >= least else np.nan
                for percent, least in LEAST_QUERIES.items()
            },
            "worst_ms": latencies_ms.max(),
            "missed_share": found.missed.sum() / found.frames.sum(),
            "most_cameras": most,
            "camera_usd_per_hour": found.card_usd_per_hour.mean() / (most or np.nan),
        }
        checks = [check for record in found.record for check in taints.of(record, "latency_ms")]
        flags = [check for check in dict.fromkeys(checks) if check not in _OF_OTHER_PROBES]
        flags += ["disturbed"] if first["disturbed"] else []
        behind = ["fell behind"] if found.busy_share.max() >= 1 else []
        rows.append(
            {key: first[key] for key in ("experiment", "entrant", "contender", "barred", *ASKED)}
            | figures
            | {f"{name}_flags": tuple(flags + (behind if name.endswith("_ms") else [])) for name in figures}
            | {"runs": len(used)}
        )
    return rows
