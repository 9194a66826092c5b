"""For a fork server to import. Its children then start with the libraries loaded and Numba set up."""

import importlib

import numpy as np

import dcgemm
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.target import host_target

for name in dcgemm.__all__:  # they load lazily
    getattr(dcgemm, name)
for name in ("dcgemm.cli.main", "s3fs"):
    importlib.import_module(name)
CpuBackend.for_shape(np.dtype("complex64"), host_target(), 1, 512, 512, 512).prepare()
