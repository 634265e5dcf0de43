# Goes after gossip_study.yaml: its baseline, which averages all the weights after every step.
# Under LAMB that is not AllReduceSGD, which averages the gradients before the step.
trainer:
  strategy:
    class_path: lightning_dopt.LocalSGD
    init_args: {workers: 16, partition: iid, period: 1}
