"""Both recipes on the stand-in, in a process of their own: DEVICE WORKDIR [no-wait]."""

import json
import sys

from segbench_lib.devices import open_device

device = open_device(sys.argv[1])

import torch  # noqa: E402
from habana_frameworks.torch.core import state  # noqa: E402

from segbench_lib import data, params, training  # noqa: E402

torch.randn = lambda *_: torch.ones(8, 8)  # for the matrix probe: many processors emulate bf16, at a crawl
if "no-wait" in sys.argv:
    device.synchronize = lambda: None
settings = params.load(
    "smoke", {"epochs": 1, "workers": 0, "compile": "auto", "width": 2, "probe_steps": 3}, sys.argv[2]
)
dataset, seen = data.prepare(settings), {}
for recipe in ("reference", "tuned"):
    run = training.Run(device, dataset, settings, recipe, seed=1)
    run.check_parity()
    state.batch_sizes.clear()
    run.fit()
    run.test()
    seen[recipe] = sorted(state.batch_sizes)
    run.time_steps()
    run.time_inference()
    run.save()
print(json.dumps({"batch_sizes": seen, "calls": sorted(set(state.calls))}))
