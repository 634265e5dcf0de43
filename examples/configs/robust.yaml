# Goes after fedavg.yaml or federated_study.yaml: the server leaves out the two lowest and highest of ten updates.
trainer:
  strategy:
    init_args:
      partition: iid
      aggregator:
        class_path: lightning_dopt.TrimmedMean  # or Median, or Krum with `faulty`
        init_args: {fraction: 0.2}
