# Trains on two nodes of eight GPUs with KubeRay. Set the image, the claim and the entrypoint, then:
#
#   kubectl apply --filename scripts/cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lockstep
spec:
  # trainer.nnodes counts the head and the workers.
  entrypoint: >-
    python -m trainer.main_ppo_sync
    actor_rollout_ref.model.path=/shared/models/policy
    data.train_files=/shared/data/train.parquet
    data.val_files=/shared/data/test.parquet
    algorithm.adv_estimator=grpo
    actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.server_python=/opt/engines/vllm/bin/python
    trainer.nnodes=2
    trainer.n_gpus_per_node=8
    trainer.save_freq=10
    trainer.default_local_dir=/shared/checkpoints/lockstep
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template: &node
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray
              image: registry.example.com/lockstep:vllm
              env:
                - name: HF_HOME
                  value: /shared/huggingface
              resources:
                limits:
                  cpu: "64"
                  memory: 512Gi
                  nvidia.com/gpu: "8"
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: shared
                  mountPath: /shared
                - name: shm
                  mountPath: /dev/shm
          volumes:
            # A ReadWriteMany claim, for data, models and checkpoints.
            - name: shared
              persistentVolumeClaim:
                claimName: lockstep-shared
            # Ray's object store takes up to 30% of the memory limit. NCCL and the engine use the rest.
            - name: shm
              emptyDir:
                medium: Memory
                sizeLimit: 192Gi
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template: *node
