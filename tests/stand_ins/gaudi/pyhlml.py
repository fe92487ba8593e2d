"""A stand-in for Intel's meter: two cards whose module ids are not their indices. Module 3 is ours."""

from habana_frameworks.torch.core import WATTS, state

_MODULE_IDS = [5, 3]


def hlmlInit():
    pass


def hlmlDeviceGetCount():
    return len(_MODULE_IDS)


def hlmlDeviceGetHandleByIndex(index):
    return index


def hlmlDeviceGetModuleID(card):
    return _MODULE_IDS[card]


def hlmlDeviceGetPowerUsage(card):
    return 1000 * (WATTS if _MODULE_IDS[card] == 3 else 70)


def hlmlDeviceGetTotalEnergyConsumption(card):
    return hlmlDeviceGetPowerUsage(card) * state.passed_s
