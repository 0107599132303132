"""Starts the probe in each Python process of a job, then runs the module that this one hides."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _start_probe() -> None:
    try:
        importlib.import_module("_stagewatch_probe.startup").start()
    except Exception as error:
        sys.stderr.write("stagewatch: the probe is off in this process: " + repr(error) + "\n")


def _run_hidden_module() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else sys.path
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.hexversion >= 0x03090000:  # A job may run helpers in any Python.
    _start_probe()
_run_hidden_module()
