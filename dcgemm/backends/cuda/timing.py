"""Times the stages of one product on a GPU. Here they run one after another; in a job they overlap."""

import time

from dcgemm.backends.cuda.backend import CudaBackend, empty
from dcgemm.backends.cuda.streams import borrowed_stream
from dcgemm.core.arrays import Array
from dcgemm.core.region import index, whole

STAGES = ("copy_in", "pad", "product", "copy_out", "combine")


def time_stages(backend: CudaBackend, a: Array, b: Array, result: Array) -> dict[str, float]:
    """Compute result = A·B, and return the seconds that each of `STAGES` took."""
    seconds = dict.fromkeys(STAGES, 0.0)
    backend.prepare()
    with borrowed_stream() as copier, copier.stream:
        last = time.perf_counter()

        def ended(stage: str) -> None:
            nonlocal last
            copier.stream.synchronize()
            now = time.perf_counter()
            seconds[stage] += now - last
            last = now

        arrived = [
            copier.upload(x.shape, backend.dtype, [(whole(x.shape), x)], False, empty) for x in (a, b.mT)
        ]
        ended("copy_in")
        left, right = (backend.pad(values, empty) for values in arrived)
        ended("pad")
        total, queue = backend.product(left, right, None, empty)
        queue()
        ended("product")
        for region, values in copier.download(total.data[index(whole(result.shape))]):
            ended("copy_out")
            result[index(region)] = values
            ended("combine")
    return seconds
