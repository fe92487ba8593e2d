"""Which notebooks run, where and in what order, and rendering. Private: its interface is the command line."""
