"""Whole signal-processing jobs, from raw samples to a picture. docs/workflows/README.md is their manual.

Public are the `run` functions of the four modules below, and the `Outcome` that they return.
"""

from . import beamform, coils, correlate, image
from .outcome import Outcome

__all__ = ["Outcome", "beamform", "coils", "correlate", "image"]
