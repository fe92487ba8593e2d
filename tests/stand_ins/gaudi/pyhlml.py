"""A stand-in for Intel's meter: cards whose module ids are not their indices. Module 3 is ours, and 7 is denied."""

from habana_frameworks.torch.core import WATTS, state

_MODULE_IDS = [7, 5, 3]


def hlmlInit():
    pass


def hlmlDeviceGetCount():
    return len(_MODULE_IDS)


def hlmlDeviceGetHandleByIndex(index):
    if _MODULE_IDS[index] == 7:
        raise OSError("HLML_ERROR_NO_PERMISSION")
    return index


def hlmlDeviceGetModuleID(card):
    return _MODULE_IDS[card]


def hlmlDeviceGetPowerUsage(card):
    return 1000 * (WATTS if _MODULE_IDS[card] == 3 else 70)


def hlmlDeviceGetPowerManagementLimit(card):
    return 600_000


def hlmlDeviceGetTotalEnergyConsumption(card):
    return hlmlDeviceGetPowerUsage(card) * state.passed_s
