"""Runs at the start of each Python process that an emulated one starts."""

from tests import emulator

if emulator.active():
    emulator.install()
