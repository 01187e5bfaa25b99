"""Running a function on the emulated device, in a process of its own."""

from tests.processes import result_in_child
from tests.second_device import emulator


def run_check(check, *arguments):
    emulator.install()
    return check(emulator.NAME, *arguments)


def emulated(check, *arguments):
    return result_in_child(run_check, check, *arguments)
