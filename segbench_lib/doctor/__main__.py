"""`python -m segbench_lib.doctor DEVICE REQUEST`: the process in which `segbench doctor` examines a device."""

import json
import sys

from segbench_lib.devices import open_device
from segbench_lib.errors import SegbenchError

try:
    device = open_device(sys.argv[1])
    from segbench_lib.doctor.worker import run_checks  # it imports torch, which must wait until the device is open

    run_checks(device, **json.loads(sys.argv[2]))
except SegbenchError as error:
    print(json.dumps({"refused": str(error)}))
