"""`dcgemm workflow NAME`. Flags pass their text on as it is, and nothing heavy is imported for `--help`."""

import argparse
import importlib
from typing import Any

from dcgemm.cli.printing import show
from dcgemm.view_flags import FLAGS, with_views

OPTIONS = (
    "memory client scheduler_file threads device device_memory precision method dtype attrs overwrite "
    "missing verify dry_run progress report storage_options scratch timeout"
)
# A flag without a metavar is a switch.
_FLAGS = {
    "out": ("PATH", "the Zarr group to create (default: keep nothing)"),
    "plot": ("FILE", "draw a picture: .png, .pdf or .svg"),
    "axes": ("NAME,NAME", "the input's axes in stored order, if it does not name them"),
    "flags": ("PATH", "an array that is true, or not zero, where the input is bad"),
    "weights": ("PATH", "an array of weights; zero is a flag"),
    "weight_axes": ("NAME,NAME", "the axes of the flags and weights, if they are not the input's"),
    "exclude": ("N,N", "antennas or coils to leave out, counted from 0"),
    "input_raw": FLAGS["raw"],
    "input_join": FLAGS["join"],
    "input_samples": FLAGS["samples"],
    "input_slice": FLAGS["slice"],
    "integrate": ("N", "samples in each integration (default: all)"),
    "channelise": ("F", "split each channel into F"),
    "taps": ("N", "of the filter bank (default: 1, a plain DFT)"),
    "window": ("NAME", "of SciPy, which multiplies the filter bank's sinc (default: hamming)"),
    "sample_rate": ("F", "if neither the recording nor the channel width gives it"),
    "sideband": ("SIDE", "upper, or lower if the spectrum in each channel is inverted"),
    "delays": ("TABLE", "seconds by which each antenna is late; or rows of time, antenna and delay"),
    "site": ("LAT,LON,HEIGHT", "in degrees and metres: where the positions count from"),
    "start_time": ("UTC", "of the first sample, such as 2024-03-01T12:00:00"),
    "phase_centre": ("RA,DEC", "to follow, in degrees of ICRS"),
    "feeds": ("KIND", "linear (the default) or circular"),
    "uvh5": ("FILE", "write the visibilities to this too"),
    "fits": ("FILE", "write the images to this too"),
    "stokes": ("I|IQUV", "store these parameters of two polarisations too"),
    "calibration": ("N,N", "find the virtual coils from the central N points of each axis of k-space"),
    "frequency": ("F", "of the first channel, such as 150MHz; or a table of each channel's"),
    "channel_width": ("F", "the step from one channel to the next, such as 100kHz"),
    "positions": ("TABLE", "of the antennas: metres east, north and up"),
    "directions": ("TABLE", "of the beams: azimuth and elevation in degrees; l and m; or unit vectors"),
    "mvdr": (None, "adapt each beam, to null interference"),
    "loading": ("SHARE", "of the mean power, added to MVDR's diagonal (default: 1e-3)"),
    "keep_voltages": (None, "store each beam's samples too"),
    "gains": ("PATH", "an array of the antennas' complex gains; for image, also a LOFAR CalTable"),
    "gain_axes": ("NAME,NAME", "the axes of the gains, if their shape does not show them"),
    "subband": ("N", "of a LOFAR file, if its name does not say"),
    "rcu_mode": ("N", "of a LOFAR file, if no CalTable says"),
    "pixels": ("N", "along each side (default: 201)"),
    "extent": ("L", "the largest l and m (default: 1, the horizon)"),
    "virtual_coils": ("N", "how many to keep"),
    "energy": ("SHARE", "or keep as many as hold this share (default: 0.95)"),
    "noise": ("PATH", "a noise scan, (coil, sample), with which to whiten"),
}
_VIEWS = "input_raw input_join input_samples input_slice"
_FRONT_END = (
    "integrate channelise taps window frequency channel_width sample_rate sideband delays gains gain_axes "
    "positions site start_time phase_centre feeds"
)
_VOLTAGES = "voltages", "a recording, or an array with the axes time, antenna and perhaps channel"
WORKFLOWS = {
    "correlate": (
        "correlate antenna voltages into visibilities",
        _VOLTAGES,
        f"{_FRONT_END} uvh5",
    ),
    "beamform": (
        "form conventional or MVDR beams, and integrate their power",
        _VOLTAGES,
        f"directions mvdr loading stokes keep_voltages {_FRONT_END}",
    ),
    "image": (
        "make a sky image from correlation matrices",
        ("visibilities", "an output of correlate, a UVH5 or LOFAR XST file, or an array"),
        "positions frequency channel_width gains gain_axes subband rcu_mode pixels extent fits site "
        "start_time",
    ),
    "coils": (
        "compress the coils of MRI k-space, and make an image",
        ("kspace", "a Zarr array or .npy file with the axes coil, ky, kx and perhaps kz and slice"),
        "virtual_coils energy noise calibration",
    ),
}


def add_arguments(parser: argparse.ArgumentParser, data: tuple[str, str], own: str) -> None:
    parser.add_argument("input", nargs="?", metavar=data[0].upper(), help=data[1])
    parser.add_argument("--simulate", nargs="?", const=True, metavar="SIZE", help="make the input instead")
    for flag in f"out plot {own} axes flags weights weight_axes exclude {_VIEWS}".split():
        metavar, text = _FLAGS[flag]
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        parser.add_argument(f"--{flag.replace('_', '-')}", help=text, **kind)


def run(workflow: str, as_json: bool, **arguments: Any) -> None:
    arguments = with_views(arguments)
    data = arguments.pop("input")
    given = {name: value for name, value in arguments.items() if value is not None}
    outcome = importlib.import_module(f"dcgemm.workflows.{workflow}").run(data, **given)
    show(as_json, outcome.to_dict(), str(outcome))
