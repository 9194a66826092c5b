"""The marker that lies with an output while it is unfinished. See docs/formats.md."""

import re
from dataclasses import asdict, dataclass, fields
from typing import get_origin, get_type_hints

from dcgemm.errors import OutputExistsError
from dcgemm.io.checkpoint.lease import RUN_FOLDER, Lease, parse_document
from dcgemm.io.checkpoint.provenance import FORMAT
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.metadata import Json

MARKER = f"{RUN_FOLDER}/run.json"


@dataclass(frozen=True)
class Marker:
    run: str  # names the journal, and stays the same when the run is resumed
    record: Json  # of the call
    array: Json  # the output's metadata
    depth: int  # K
    updating: bool = False
    copying: bool = False  # an update is complete, and is being copied over the old values
    sums: str = "K"  # what the range of a partial sum stands for

    def write(self, lease: Lease) -> None:
        lease.put_json(MARKER, {"format": FORMAT, **asdict(self)}, durable=self.updating)


def read_marker(location: Location) -> Marker | None:
    with storage_errors(f"reading {location}"):
        text = location.get(MARKER)
    if text is None:
        return None
    document = parse_document(text)
    if document.get("format", FORMAT) != FORMAT:
        raise OutputExistsError(
            f"{location} holds an unfinished run in format {document['format']!r}, which this version "
            "of dcgemm does not know. Finish it with a newer one"
        )
    known = {field.name: document.get(field.name, field.default) for field in fields(Marker)}
    is_typed = all(
        isinstance(known[name], get_origin(kind) or kind) for name, kind in get_type_hints(Marker).items()
    )
    if not is_typed or not re.fullmatch("[0-9a-f]+", document["run"]):
        return Marker("", {}, {}, 0)  # torn by a power cut, but it still marks an unfinished output
    return Marker(**known)
