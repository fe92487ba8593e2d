"""One batch's gradient and the test scores, under torchrun or alone: DATASET OUTPUT."""

import sys

import torch

from segbench_lib import data, params
from segbench_lib.devices import open_device
from segbench_lib.models import build_model
from segbench_lib.training._engine import Engine
from segbench_lib.training._feeds import Feed
from segbench_lib.training._loop import Loop
from segbench_lib.training._team import Team

device, dataset, settings = open_device("cpu"), data.open_dataset(sys.argv[1]), params.load("smoke")
torch.set_num_threads(1)
team = Team(device)
engine = Engine(device, build_model("unet", 20, 4), 20, settings, device.reference(), team)
loop = Loop(engine, Feed(dataset), dataset, settings, seed=1)
loss, confusion = loop.evaluate("test")  # nine crops: the last batch leaves one rank with nothing
engine.backward(*next(loop._load("train", [[0, 1, 2]])))  # still in evaluation mode, so batch norm is frozen
if team.leads:
    torch.save({"loss": loss, "confusion": torch.from_numpy(confusion), "gradient": engine.gradient()}, sys.argv[2])
