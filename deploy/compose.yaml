# A scheduler, two workers and an S3 store with the bucket `data`, on one machine.
#
#     export S3_SECRET=...    # choose one
#     docker compose -f deploy/compose.yaml up -d
#     docker compose -f deploy/compose.yaml run --rm client \
#         dcgemm doctor --scheduler tls://scheduler:8786 s3://data
#
# Dask's traffic uses TLS. Only the dashboard and the store are published, and only on loopback.
name: dcgemm

x-keys: &keys
  AWS_ACCESS_KEY_ID: dcgemm
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?choose a secret key for the store}

x-dcgemm: &dcgemm
  image: dcgemm
  pull_policy: never # setup builds it
  init: true
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_EC2_METADATA_DISABLED: "true"
  volumes: ["tls:/tls:ro"]
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  setup:
    <<: *dcgemm
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command:
      - sh
      - -ec
      - |
        test -s /tls/tls.yaml || make-tls.sh /tls/tls.yaml
        python -c "import s3fs; s3fs.S3FileSystem().makedirs('data', exist_ok=True)"
    volumes: ["tls:/tls"]
    depends_on:
      s3: {condition: service_healthy}

  scheduler:
    <<: *dcgemm
    command: dask scheduler --protocol tls --dashboard-address :8787 --preload dcgemm.dashboard.serving
    ports: ["127.0.0.1:8787:8787"]

  worker:
    <<: *dcgemm
    # It takes its threads and its memory limit from the container's, and dcgemm its budget from that.
    command: dask worker tls://scheduler:8786 --no-dashboard --dashboard-address 127.0.0.1:0
    restart: unless-stopped
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "2", memory: 4G}

  client:
    <<: *dcgemm
    profiles: [client]

  s3:
    image: chrislusf/seaweedfs:4.18
    # Its master, volume server and filer ask for no key, so they stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *keys
    healthcheck:
      test: wget -q --spider http://127.0.0.1:8333/healthz
      interval: 5s
      start_period: 60s
    volumes: ["data:/data"]
    ports: ["127.0.0.1:8333:8333"]

volumes:
  tls:
  data:
