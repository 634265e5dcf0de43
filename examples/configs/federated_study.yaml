# FedAvg under label skew: 100 clients, 10 a round. Add fedprox.yaml or fedadam.yaml to compare.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.05}
data:
  init_args: {dataset: fashion_mnist}
trainer:
  max_epochs: 50
  strategy:
    class_path: lightning_dopt.FedAvg
    init_args:
      workers: 100
      workers_per_round: 10
      partition:
        class_path: lightning_dopt.Dirichlet
        init_args: {alpha: 0.3}
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: lightning_logs, name: fedavg}
  callbacks:
    - class_path: lightning_dopt.ClientMonitor
