import os
import sys
from pathlib import Path

import pytest
from helpers import STAND_INS
from hypothesis import settings

os.environ["TQDM_DISABLE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # test files run side by side, and idle OpenMP threads spin
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STAND_INS), os.environ.get("PYTHONPATH")]))
sys.path.append(str(STAND_INS))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """A folder with real datasets under data/, and the study's result files under study-results/."""
    if not (folder := os.environ.get("SEGBENCH_SHARED")):
        pytest.skip("SEGBENCH_SHARED is not set")
    return Path(folder)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "My Données [v2]"


@pytest.fixture(scope="session")
def cpu():
    from segbench_lib.devices import open_device

    return open_device("cpu")


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    from segbench_lib import data, params

    return data.prepare(params.load("smoke", {}, tmp_path_factory.mktemp("generated")))
