# One image for the scheduler, the workers and the client. Build it at the top of the checkout:
#
#     docker build -f deploy/Dockerfile -t dcgemm .
#     docker build -f deploy/Dockerfile -t dcgemm:cuda --build-arg EXTRAS=dashboard,s3,cuda .
#
# The cuda extra brings CUDA's libraries, so the host needs only a driver and NVIDIA's container toolkit.
FROM python:3.11-slim

ARG EXTRAS=dashboard,s3
RUN --mount=type=bind,target=/src,rw pip install --no-cache-dir "/src[$EXTRAS]" \
    && useradd --uid 1000 --create-home dcgemm \
    && install -d -o 1000 -m 700 /tls
COPY deploy/make-tls.sh /usr/local/bin/

USER 1000
WORKDIR /home/dcgemm
# In /tmp, compiled kernels are kept under any other user id too.
ENV DASK_CONFIG=/tls/tls.yaml NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
CMD ["dcgemm", "--help"]
