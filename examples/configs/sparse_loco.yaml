# Rounds that send under half a bit for each weight.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 40
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.SparseLoCo
    init_args: {workers: 4, period: 5}
  callbacks:
    - class_path: lightning_dopt.TrafficMonitor
