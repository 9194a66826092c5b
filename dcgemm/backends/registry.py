"""The back ends that there are. A new family is a folder with a `Provider`, and one entry here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dcgemm.backends.cpu.int8.provider import CPU_INT8
from dcgemm.backends.cpu.provider import CPU, CPU_THIN
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.int8.provider import CUDA_INT8
from dcgemm.backends.cuda.provider import CUDA
from dcgemm.backends.protocol import Backend
from dcgemm.backends.provider import Accuracy, Request
from dcgemm.backends.series.backend import SERIES

PROVIDERS = {provider.name: provider for provider in (CPU, CPU_THIN, CPU_INT8, SERIES, CUDA, CUDA_INT8)}

Hardware = Mapping[str, Any]
"""What each provider that can run on a worker has found there, by the provider's name."""


@dataclass(frozen=True)
class Requirement:
    """The hardware that a back end was chosen for."""

    provider: str
    planned: Any

    def is_met_by(self, hardware: Hardware) -> bool:
        found = hardware.get(self.provider)
        return found is not None and PROVIDERS[self.provider].can_run(found, self.planned)


def probe_hardware(gpu: Gpu | None) -> Hardware:
    """Look at this process's processor, and at its GPU if it is given."""
    return {name: found for name, provider in PROVIDERS.items() if (found := provider.probe(gpu)) is not None}


def offers(
    request: Request, device: str, workers: Sequence[Hardware]
) -> Iterator[tuple[Backend[Any, Any], Requirement]]:
    """Yield each back end that all these workers can run for a request. The planner takes the quickest."""
    for name, provider in sorted(PROVIDERS.items(), key=lambda item: not item[1].insists(request)):
        if provider.device == device and all(name in hardware for hardware in workers):
            weakest = min(hardware[name] for hardware in workers)
            if backend := provider.offer(request, weakest):
                yield backend, Requirement(name, weakest)
                if provider.insists(request):
                    return


def loosest_accuracy(request: Request, device: str) -> Accuracy:
    """Bound the errors of every back end that may have served a request on a device."""
    each = [provider.accuracy(request) for provider in PROVIDERS.values() if provider.device == device]
    return Accuracy(max(x.term_error for x in each), any(x.one_chain for x in each))
