# No backward pass: four workers try two directions each.
model:
  network: linear
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 0.01}
trainer:
  max_epochs: 40
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.RandomSearch
    init_args: {workers: 4, directions: 2, sigma: 1e-3}
  callbacks:
    - class_path: lightning_dopt.SearchMonitor
