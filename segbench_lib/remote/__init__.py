"""Executors that run a command's tasks somewhere other than this machine.

slurm   makes each task a job, and reports on them
sbatch  turns a profile's `cluster` section into one job's resources
"""
