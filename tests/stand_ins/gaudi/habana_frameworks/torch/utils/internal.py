from habana_frameworks.torch import LAZY


def is_lazy():
    return LAZY
