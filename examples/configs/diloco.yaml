# Rare exchanges, with an outer optimizer.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 40
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.DiLoCo
    init_args:
      workers: 4
      period: 20
      outer_optimizer:
        class_path: torch.optim.SGD
        init_args: {lr: 0.7, momentum: 0.9, nesterov: true}
  callbacks:
    - class_path: lightning_dopt.TrafficMonitor
