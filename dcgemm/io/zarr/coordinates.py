"""Coordinates beside an output in a group, where xarray looks for them."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr

from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.groups import node_type

Coordinates = Mapping[str, tuple[str, Any, Any]]
"""name → (axis, values, attributes)"""


@retried
def check_fits_group(
    group: Location, member: str, sizes: Mapping[str, int], coordinates: Coordinates
) -> None:
    """Refuse what would mislabel the output, or keep xarray from opening the group."""
    if member in coordinates:
        raise OutputExistsError(f"out: {member!r} is also the name of a coordinate. Choose another name")
    if node_type(group) is None:
        return
    with warnings.catch_warnings(action="ignore"):  # about files in the group that are not Zarr's
        others = dict(zarr.open_group(group.store, mode="r", use_consolidated=False).arrays())
    others.pop(member, None)
    remedy = "Name the output's axes with dims, or choose another group"
    for name, array in others.items():
        for dim, length in zip(
            getattr(array.metadata, "dimension_names", None) or (), array.shape, strict=False
        ):
            if sizes.get(dim, length) != length:
                raise OutputExistsError(
                    f"out: {name!r} in {group} has an axis {dim!r} of another length. {remedy}"
                )
    if shared := coordinates.keys() & others.keys():
        import xarray  # the caller has it, or there would be no coordinates

        existing = xarray.open_zarr(group.store, consolidated=False, chunks=None, drop_variables=[member])
        for name in shared:
            if not existing[name].variable.equals(
                xarray.Variable(coordinates[name][0], np.asarray(coordinates[name][1]))
            ):
                raise OutputExistsError(f"out: {group} already has a different {name!r}. {remedy}")


def encode_coordinates(coordinates: Coordinates) -> dict[str, bytes]:
    """Their keys and values in a group. Done before the run, since it can fail."""
    if not coordinates:
        return {}
    import xarray

    documents: dict[str, Any] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # that strings are not in the v3 standard yet
            store = zarr.storage.MemoryStore(documents)
            xarray.Dataset(coords=coordinates).to_zarr(store, zarr_format=3, consolidated=False)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputValueError(
            f"the coordinates {', '.join(coordinates)} cannot all be stored in Zarr: {error}. "
            "Drop those that cannot, or reset a stacked index"
        ) from None
    return {key: value.to_bytes() for key, value in documents.items() if key != "zarr.json"}


def write_coordinates(group: Location, encoded: Mapping[str, bytes]) -> None:
    """Those that the group has already were found equal, and stay as they are."""
    names = {key.partition("/")[0] for key in encoded}
    new = {name for name in names if node_type(group.child(name)) is None}
    for key in sorted(encoded):  # each one's chunks before its metadata
        if key.partition("/")[0] in new:
            group.set(key, encoded[key])
