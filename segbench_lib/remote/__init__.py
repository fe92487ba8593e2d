"""Executors that run a command's tasks somewhere other than this machine."""
