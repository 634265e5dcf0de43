# A ring of sixteen workers, which send one number in thirty-two.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 50
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.ChocoSGD
    init_args:
      workers: 16
      topology: ring
      gamma: 0.2
      compression:
        class_path: lightning_dopt.TopK
        init_args: {fraction: 0.03125}
  callbacks:
    - class_path: lightning_dopt.ConsensusMonitor
