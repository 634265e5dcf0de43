# Local SGD on four simulated hosts, one of which has a quarter of the others' speed.
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.LocalSGD
    init_args:
      period: 8
      speeds: [1, 1, 1, 0.25]
  callbacks:
    - class_path: lightning_dopt.TrafficMonitor
      init_args:
        mbit: 10
        step_seconds: [0.05, 0.05, 0.05, 0.2]
