# Three coupled replicas, each of which sees all the data.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.Parle
    init_args: {workers: 3, period: 25}
  callbacks:
    - class_path: lightning_dopt.ConsensusMonitor
