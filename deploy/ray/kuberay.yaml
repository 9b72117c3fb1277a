# A Ray cluster for the KubeRay operator, with `warmroute serve` beside its head. It needs a Secret:
#   kubectl create secret generic warmroute-ray --from-file=token=<(openssl rand -hex 32 | tr -d '\n')
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: warmroute
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", include-dashboard: "false"}
    template:
      spec:
        enableServiceLinks: false # Or a Service could overwrite WARMROUTE_* variables.
        shareProcessNamespace: true # `serve` is a Ray driver, so it must be on one node with the head.
        terminationGracePeriodSeconds: 150
        securityContext: &not-root {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
        containers:
          - name: ray-head
            image: &image warmroute-worker:0.1.0
            env: &ray-env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: warmroute-ray, key: token}}
              - name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: warmroute-ray, key: hf-token, optional: true}}
              - name: WARMROUTE_API_KEY
                valueFrom: {secretKeyRef: {name: warmroute-ray, key: api-keys, optional: true}}
            ports: [{name: gcs-server, containerPort: 6379}]
            # The operator's own probes ask Ray's dashboard, which the image does not have.
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            volumeMounts: &ray-sockets [{name: ray, mountPath: /tmp/ray}]
          # Until enough GPU nodes have joined, this ends with "too few GPUs" and Kubernetes starts it again.
          - name: serve
            image: *image
            args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, "--ray=127.0.0.1:6379", --workers=4, --device=cuda, --host=0.0.0.0]
            env: *ray-env
            ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 50051}]
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {memory: 4Gi}
            volumeMounts: *ray-sockets
        volumes: [{name: ray, emptyDir: {}}]
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          enableServiceLinks: false
          securityContext: *not-root
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: *image
              env: *ray-env
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60}
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 2}
              volumeMounts: [{name: models, mountPath: /home/warmroute/.cache/huggingface}]
          volumes: [{name: models, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: warmroute-router
spec:
  selector: {ray.io/cluster: warmroute, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
