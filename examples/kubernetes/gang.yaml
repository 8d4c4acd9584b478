# Two pods of two GPUs each, which start together or not at all, and may be preempted.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # An eviction is no failure of the job's.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
  template:
    metadata:
      annotations:
        hotberth/gang-size: "2"
        hotberth/interrupt: checkpoint
        hotberth/estimate: 1h
    spec:
      schedulerName: hotberth
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: busybox:1
          command: [sh, -c, "trap 'echo saved; exit 1' TERM; sleep 3600 & wait"]
          resources:
            limits: { nvidia.com/gpu: 2 }
