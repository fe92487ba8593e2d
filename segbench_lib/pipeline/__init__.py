"""What a command runs, where and in what order. It never opens a device, and never imports torch.

commands    checks the request, and turns it into `tasks`, which an `executor` runs
plan        the runs that a profile asks for
kernel      executes one notebook; `launch` gives it its parameters, and `ranks` starts one for each card
discovery   finds the devices, each in the Python of its `environments` entry
screen      launches short runs in turn, until speed is settled
forecast    a dry run: what would be done, with the `estimate` of its time
reruns      decides which finished work still stands; `planner` tells it what is wanted, and notes its answer
retime      times a disturbed run again
render      executes the report's notebook
"""
