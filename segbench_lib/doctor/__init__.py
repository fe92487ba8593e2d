"""`segbench doctor`, the acceptance test: `command` starts the processes, and `checks` runs in them."""
