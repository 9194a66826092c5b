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
    "frequency": ("F", "of the first channel, such as 150MHz; or a table of each channel's"),
    "channel_width": ("F", "the step from one channel to the next, such as 100kHz"),
    "positions": ("TABLE", "of the antennas: metres east, north and up"),
    "directions": ("TABLE", "of the beams: azimuth and elevation in degrees; l and m; or unit vectors"),
    "mvdr": (None, "adapt each beam, to null interference"),
    "loading": ("SHARE", "of the mean power, added to MVDR's diagonal (default: 1e-3)"),
    "keep_voltages": (None, "store each beam's samples too"),
    "gains": ("PATH", "an array of the antennas' complex gains, or a LOFAR CalTable"),
    "gain_axes": ("NAME,NAME", "the axes of the gains (default: antenna, or channel,antenna)"),
    "subband": ("N", "of a LOFAR file, if its name does not say"),
    "rcu_mode": ("N", "of a LOFAR file, if no CalTable says"),
    "pixels": ("N", "along each side (default: 201)"),
    "extent": ("L", "the largest l and m (default: 1, the horizon)"),
    "virtual_coils": ("N", "how many to keep"),
    "energy": ("SHARE", "or keep as many as hold this share (default: 0.95)"),
    "noise": ("PATH", "a noise scan, (coil, sample), with which to whiten"),
}
_VIEWS = "input_raw input_join input_samples input_slice"
_VOLTAGES = "voltages", "a recording, or an array with the axes time, antenna and perhaps channel"
WORKFLOWS = {
    "correlate": (
        "correlate antenna voltages into visibilities",
        _VOLTAGES,
        "integrate channelise frequency channel_width",
    ),
    "beamform": (
        "form conventional or MVDR beams, and integrate their power",
        _VOLTAGES,
        "positions directions frequency channel_width mvdr loading integrate keep_voltages",
    ),
    "image": (
        "make a sky image from correlation matrices",
        ("visibilities", "an output of correlate, a LOFAR XST file, a Zarr array or a .npy file"),
        "positions frequency channel_width gains gain_axes subband rcu_mode pixels extent",
    ),
    "coils": (
        "compress the coils of MRI k-space, and make an image",
        ("kspace", "a Zarr array or .npy file with the axes coil, ky, kx and perhaps kz and slice"),
        "virtual_coils energy noise",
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
