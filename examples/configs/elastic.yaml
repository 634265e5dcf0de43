# Workers on springs around a centre.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.ElasticAveraging
    init_args: {workers: 4, period: 10, moving_rate: 0.9}
  callbacks:
    - class_path: lightning_dopt.ConsensusMonitor
