#!/bin/sh
# Writes Dask settings that require TLS, with a new key and a self-signed certificate inside them.
#
#     deploy/make-tls.sh ~/tls.yaml
#     export DASK_CONFIG=~/tls.yaml    # for the scheduler, each worker and each client
#
# Whoever can read the file can run code on the cluster. It is good for a year, and never overwritten.
set -euC
umask 077
file=${1:?usage: make-tls.sh FILE}

pem=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=dcgemm -days 365)

cat >"$file" <<EOF
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: &pem |
$(printf '%s\n' "$pem" | sed 's/^/        /')
      scheduler: {cert: *pem}
      worker: {cert: *pem}
      client: {cert: *pem}
EOF
