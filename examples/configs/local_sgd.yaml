# Average every eight steps, behind the next four.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.LocalSGD
    init_args: {workers: 4, period: 8, delay: 4}
  callbacks:
    - class_path: lightning_dopt.TrafficMonitor
