"""Both recipes on the stand-in, in a process of their own: DEVICE WORKDIR [ANOTHER WORKDIR].

In the second folder they run again, with a clock that does not wait and no card named.
"""

import json
import os
import sys

from segbench_lib.devices import open_device

device = open_device(sys.argv[1])

from habana_frameworks.torch.core import state  # noqa: E402

from segbench_lib import data, params, training  # noqa: E402
from segbench_lib.models import unet  # noqa: E402

unet.LEVELS = 2
training.probes._FIRST_SIDE = training.probes._LARGEST_SIDE = 8  # many processors emulate bf16, at a crawl


def batch_sizes(workdir, recipe):
    settings = params.load("smoke", {"epochs": 1, "workers": 0, "compile": "auto", "probe_steps": 3}, workdir)
    run = training.Run(device, data.prepare(settings), settings, recipe, seed=1)
    run.check_parity()
    state.batch_sizes.clear()
    run.fit()
    run.test()
    sizes = sorted(state.batch_sizes)
    run.time_steps()
    run.time_inference()
    run.save()
    return sizes


seen = {recipe: batch_sizes(sys.argv[2], recipe) for recipe in ("reference", "tuned")}
calls = sorted(set(state.calls))
for workdir in sys.argv[3:]:
    device.synchronize = lambda: None
    del os.environ["HLS_MODULE_ID"]
    for recipe in seen:
        batch_sizes(workdir, recipe)
print(json.dumps({"batch_sizes": seen, "calls": calls}))
