"""What the caller and a recording's headers say of the voltages' frequencies and rate."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError

from ..geometry import frequencies_of, hertz, require_room_for_frequencies
from ..named import Axes, Named
from ..workflow import Workflow


@dataclass(frozen=True)
class Settings:
    """The keywords that `correlate` and `beamform` share, as the caller gave them."""

    integrate: Any
    channelise: Any
    taps: Any
    window: Any
    frequency: Any
    channel_width: Any
    sample_rate: Any
    sideband: Any
    delays: Any
    gains: Any
    gain_axes: Axes
    positions: Any
    site: Any
    start_time: Any
    phase_centre: Any
    feeds: Any


@dataclass(frozen=True)
class Band:
    """The input's channels."""

    centres: Named | None
    rate: float | None
    sign: int  # −1 if the spectrum within each is inverted
    is_real: bool

    @classmethod
    def of(cls, workflow: Workflow, data: Named, given: Settings) -> "Band":
        attrs, is_real = recorded(data), data.values.dtype.kind != "c"
        frequency, width = given.frequency, given.channel_width
        # The headers say nothing of channels that the caller has renamed.
        if "channel_width" not in attrs or ("channel" in data.values.dims) == ("channel" in data.axes):
            width = attrs.get("channel_width") if width is None else width
            if frequency is None and "frequency" in attrs:
                frequency = np.full(1 if width else data.sizes.get("channel", 1), attrs["frequency"])
        rate = (
            attrs.get("sample_rate") if given.sample_rate is None else hertz("sample_rate", given.sample_rate)
        )
        if rate is None and width is not None:
            rate = abs(hertz("channel_width", width)) * (1 + is_real) or None
        if rate is not None and rate <= 0:
            raise InputValueError(f"sample_rate={given.sample_rate!r}: expected a positive frequency")
        lower = choice("sideband", given.sideband or attrs.get("sideband"), ("upper", "lower")) == "lower"
        centres = None if frequency is None else frequencies_of(frequency, width, data.sizes, workflow.budget)
        return cls(centres, rate, -1 if lower else 1, is_real)

    def required_rate(self, purpose: str) -> float:
        if not self.rate:
            raise InputValueError(f"{purpose} need channel_width or sample_rate")
        return self.rate

    @property
    def carriers(self) -> Named:
        """The frequency on the sky that is zero in each channel's samples."""
        centres = self.centres or Named(np.zeros(()), ())
        return Named(centres.values - self.sign * self.is_real * (self.rate or 0) / 4, centres.axes)

    def divided(self, fine: int, axis: str, budget: int) -> Named | None:
        """Give the frequencies after a filter bank."""
        if not self.centres or fine == 1:
            return self.centres
        rate = self.required_rate("the new channels' frequencies")
        require_room_for_frequencies(self.centres.values.size * fine, budget)
        channels = np.arange(fine // 2) if self.is_real else np.arange(fine) - fine // 2
        return Named(
            self.carriers.values[..., None] + self.sign * (channels / fine * rate), (*self.centres.axes, axis)
        )


def recorded(data: Named) -> dict[str, Any]:
    """Give the attributes of a recording, or of a copy of one. Other arrays' may mean anything."""
    attrs = data.values.attrs
    return dict(attrs) if isinstance(attrs.get("sample_rate"), numbers.Real) or "sideband" in attrs else {}


def choice(name: str, given: Any, known: Sequence[str]) -> str:
    if (chosen := str(given or known[0]).lower()) not in known:
        raise InputValueError(f"{name}={given!r}: expected {' or '.join(known)}")
    return chosen
