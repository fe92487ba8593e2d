from segbench_lib.analysis._html import Html


def sweep(e):
    return Html()


def show_sweep(e):
    return Html()
