# Sixteen workers, each of which hears from one other a step, in half precision.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.02, momentum: 0.9}
trainer:
  max_epochs: 50
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.DecentralizedSGD
    init_args: {workers: 16, topology: one_peer, compression: bf16}
  callbacks:
    - class_path: lightning_dopt.ConsensusMonitor
