"""LOFAR station files: cross-correlation statistics (XST) and calibration tables.

Both are little-endian complex128. Receivers alternate between an antenna's X and Y dipoles.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from dcgemm.core.options import checked
from dcgemm.errors import InputNotFoundError, InputValueError

from ..named import Named, stored
from ..workflow import Workflow

_SUBBANDS = 512
_END_OF_HEADER = b"HeaderStop\n"
# For each receiver mode, the band's lower edge and the clock, in Hz.
_MODES = dict.fromkeys([1, 2, 3, 4], (0, 200e6)) | {5: (100e6, 200e6), 6: (160e6, 160e6), 7: (200e6, 200e6)}


def is_station_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".dat"


def open_xst(workflow: Workflow, given: Any, antennas: int) -> Named:
    path, receivers = _existing("visibilities", given), 2 * antennas
    if "_acc" in path.name.lower():
        raise InputValueError(
            f"visibilities: {path} is an ACC file, which sweeps the subbands. Give an XST file"
        )
    slots, rest = divmod(path.stat().st_size, 16 * receivers**2)
    if rest or not slots:
        raise InputValueError(
            f"visibilities: {path} has {path.stat().st_size:,} bytes, but a time slot of {antennas} antennas "
            f"takes {16 * receivers**2:,}. It is cut short, or positions has the wrong number of rows"
        )
    matrices = np.memmap(path, "<c16", "r", shape=(slots, antennas, 2, antennas, 2))
    start = np.nan_to_num(matrices[0].reshape(receivers, receivers))
    if abs(start - start.conj().T).max() > 1e-6 * abs(start).max():
        raise InputValueError(
            f"visibilities: {path} does not hold Hermitian matrices of {receivers} receivers. "
            "It is not an XST file, or positions has the wrong number of rows"
        )
    view = workflow.open("visibilities", matrices)
    return Named(view, ("time", "antenna", "polarisation", "antenna_2", "polarisation_2"))


def subband_of(xst: Any, subband: Any) -> int:
    """The caller's, else that in a name such as 20170621_072634_sb350_xst.dat."""
    in_name = re.search(r"(?i)(?<![a-z])sb(\d+)", Path(xst).name) if is_station_file(xst) else None
    if subband is None and not in_name:
        raise InputValueError("the subband is not in the file's name, as in _sb350_xst.dat. Give subband")
    number = int(in_name[1] if subband is None and in_name else checked("subband", subband, int))
    if not 0 <= number < _SUBBANDS:
        raise InputValueError(f"subband={number}: expected 0 to {_SUBBANDS - 1}")
    return number


def frequency_of(subband: int, rcu_mode: Any, table: Any) -> float:
    """The mode is the caller's, else the calibration table's."""
    stated = re.search(rb"\.Mode *= *([1-7])", _header(table)) if is_station_file(table) else None
    if rcu_mode is None and not stated:
        raise InputValueError(
            "an XST file does not say its band. Give rcu_mode, frequency, or a CalTable as gains"
        )
    mode = int(stated[1]) if rcu_mode is None and stated else checked("rcu_mode", rcu_mode, int)
    if mode not in _MODES:
        raise InputValueError(f"rcu_mode={mode}: expected 1 to 7")
    if stated and _MODES[int(stated[1])] != _MODES[mode]:
        raise InputValueError(f"gains: {table} is for mode {int(stated[1])}, but rcu_mode is {mode}")
    edge, clock = _MODES[mode]
    return edge + subband * clock / (2 * _SUBBANDS)


def open_gains(workflow: Workflow, given: Any, subband: int, antennas: int) -> Named:
    """The table's gains are the conjugates of ours."""
    path, offset = _existing("gains", given), len(_header(given))
    if (size := path.stat().st_size - offset) != (expected := _SUBBANDS * 2 * antennas * 16):
        raise InputValueError(
            f"gains: {path} has {size:,} bytes of gains, but {antennas} antennas take {expected:,}"
        )
    gains = np.fromfile(path, "<c16", offset=offset).reshape(_SUBBANDS, antennas, 2)[subband].conj()
    return stored(workflow.open("gains", gains), ("antenna", "polarisation"))


def _header(given: Any) -> bytes:
    """Old tables have none."""
    with _existing("gains", given).open("rb") as file:
        text, end, _ = file.read(1 << 16).partition(_END_OF_HEADER)
    return text + end if end else b""


def _existing(name: str, given: Any) -> Path:
    if not (path := Path(given).expanduser()).is_file():
        raise InputNotFoundError(f"{name}: there is no file at {path}")
    return path
