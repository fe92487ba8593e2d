"""`03_sweep`: step timings at many settings of one device. `points` lists them, and `runner` times them."""
