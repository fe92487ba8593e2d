from segbench_lib.analysis._html import Html


def tuning(e):
    return Html()


def show_tuning(e):
    return Html()
