"""A stored output while its lease is held: rechecked, written, and then sealed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dcgemm.core.options import Options
from dcgemm.core.region import Region
from dcgemm.io.checkpoint.fingerprint import array_fingerprint
from dcgemm.io.checkpoint.journal import Journal
from dcgemm.io.checkpoint.keeper import LeaseKeeper
from dcgemm.io.checkpoint.lease import LEASES, RUN_FOLDER, Lease
from dcgemm.io.checkpoint.marker import MARKER, Marker
from dcgemm.io.checkpoint.replay import copy_over, sound_claims
from dcgemm.io.sink import Partial
from dcgemm.io.source import Source
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.tasks import Mapper
from dcgemm.io.zarr.metadata import Json
from dcgemm.io.zarr.sink import ZarrSink
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.io.zarr.units import UnitFormat


class JournalledRun:
    def __init__(
        self,
        keeper: LeaseKeeper,
        member: str,
        marker: Marker,
        units: UnitFormat,
        options: Options,
        publish: Callable[["JournalledRun", Json], None],
    ) -> None:
        self.marker, self.journal = marker, Journal(units.location, marker.run)
        self._keeper, self._units, self._options, self._publish = keeper, units, options, publish
        self._member = member  # of the leased group, or "" if the array itself is leased

    @property
    def lease(self) -> Lease:
        return self._keeper.lease.within(self._member)

    @property
    def sink(self) -> ZarrSink:
        return ZarrSink(self._units, self.lease, self.journal, staging=self.marker.updating)

    @property
    def computed(self) -> bool:
        return self.marker.copying

    def kept(self, mapper: Mapper) -> dict[Region, tuple[Partial, ...]]:
        return sound_claims(self.sink, mapper)

    def result(self) -> Source:
        location = self.lease.location
        place = location.child(self.journal.staged) if self.marker.updating else location
        source = ZarrSource.at("out", self._units.array, place, replace(self._options, missing="error"))
        return replace(source, lease=self.lease)

    def forget(self, regions: Sequence[Region]) -> None:
        self._keeper.renew()
        self.lease.delete(self.journal.records_touching(regions))

    def seal(self, mapper: Mapper, verification: Json | None) -> Json | None:
        location = self.lease.location
        if verification:
            self.marker = replace(self.marker, record=self.marker.record | {"verification": verification})
        self._keeper.renew()
        if self.marker.updating:
            self._copy_over(mapper)
        with storage_errors(f"out: finishing {location}"):
            sealing = {"run": self.marker.run, "result": array_fingerprint(location, self.marker.array)}
            self._publish(self, self.marker.record | sealing)
            tidy(self.lease)
        return self.marker.record.get("verification")

    def _copy_over(self, mapper: Mapper) -> None:
        """From here on the old values are lost, so the only way is forward."""
        self.marker = replace(self.marker, copying=True)
        self.marker.write(self.lease)
        copy_over(self.sink, mapper)
        self._keeper.renew()


def tidy(lease: Lease) -> None:
    """Remove what a run has kept beside an array."""
    remove_journals(lease)
    lease.delete([MARKER])
    if lease.member:  # its lease lies with its group
        lease.location.child(RUN_FOLDER).delete_all()


def remove_journals(lease: Lease, but: str = "") -> None:
    names = {f"{RUN_FOLDER}/{name}" for name in lease.location.child(RUN_FOLDER).list_names()}
    for folder in names - {MARKER, LEASES, f"{RUN_FOLDER}/{but}"}:
        lease.delete_all(folder)
