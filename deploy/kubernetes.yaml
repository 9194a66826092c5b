# One product, on a cluster that the Dask operator starts for it and removes afterwards.
# Set the image, the URLs and the sizes. Then:
#
#     deploy/make-tls.sh tls.yaml
#     kubectl create secret generic dcgemm-tls --from-file=tls.yaml
#     kubectl create secret generic dcgemm-s3 --from-env-file=s3.env    # AWS_ACCESS_KEY_ID=... and so on
#     kubectl apply -f deploy/kubernetes.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dcgemm
spec:
  job:
    spec:
      <<: &pod
        automountServiceAccountToken: false
        securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
        volumes:
          - {name: tls, secret: {secretName: dcgemm-tls, defaultMode: 0440}}
      restartPolicy: OnFailure # the same command resumes
      activeDeadlineSeconds: 86400 # but a mistake must not hold the cluster for ever
      initContainers:
        - <<: &container
            image: dcgemm # as you pushed it
            env:
              - {name: DASK_SCHEDULER_ADDRESS, value: "tls://dcgemm-scheduler:8786"} # the operator's is tcp://
            envFrom:
              - secretRef: {name: dcgemm-s3}
            volumeMounts:
              - {name: tls, mountPath: /tls, readOnly: true}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          name: doctor # waits for all workers, since the plan is made for those that are there
          command: [dcgemm, doctor, --scheduler, $(DASK_SCHEDULER_ADDRESS)]
          args: ["s3://data", --workers, "4", --timeout, "600"]
      containers:
        - <<: *container
          name: client
          command: [dcgemm, gemm, --scheduler, $(DASK_SCHEDULER_ADDRESS)]
          args: ["s3://data/A.zarr", "s3://data/B.zarr", "s3://data/C.zarr"]

  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          <<: *pod
          containers:
            - <<: *container
              name: worker
              # It takes its threads and its memory limit from the container's, and dcgemm its budget from that.
              command: [dask, worker, $(DASK_SCHEDULER_ADDRESS), --name, $(DASK_WORKER_NAME)]
              args: [--no-dashboard, --dashboard-address, "127.0.0.1:0"]
              resources:
                limits: {cpu: "16", memory: 64Gi} # with the CUDA image, add nvidia.com/gpu: 1
      scheduler:
        spec:
          <<: *pod
          containers:
            - <<: *container
              name: scheduler
              # The dashboard has no TLS: kubectl port-forward deployment/dcgemm-scheduler 8787
              command: [dask, scheduler, --protocol, tls, --dashboard-address, "127.0.0.1:8787"]
              args: [--preload, dcgemm.dashboard.serving]
              resources:
                requests: {cpu: "1", memory: 2Gi}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: dcgemm, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, port: 8786, protocol: TCP}
