"""`03_sweep`: step timings at many settings. `points` lists them, `runner` goes through them, `timer` times one."""
