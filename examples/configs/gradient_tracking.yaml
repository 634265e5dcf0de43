# Sixteen workers on a ring, each with few classes. Each follows an estimate of the mean gradient.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 50
  strategy:
    class_path: lightning_dopt.GradientTracking
    init_args:
      workers: 16
      topology: ring
      partition:
        class_path: lightning_dopt.Dirichlet
        init_args: {alpha: 0.1, min_size: 32}
