# Twenty clients with two or so classes each, who correct their gradients for their drift.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.1}
data:
  init_args: {batch_size: 16}
trainer:
  max_epochs: 50
  strategy:
    class_path: lightning_dopt.Scaffold
    init_args:
      workers: 20
      workers_per_round: 10
      partition:
        class_path: lightning_dopt.LabelShards
        init_args: {per_worker: 2}
  callbacks:
    - class_path: lightning_dopt.ClientMonitor
