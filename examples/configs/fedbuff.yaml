# Ten clients whose speeds differ tenfold. The server steps after every third arrival.
model:
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.1}
data:
  init_args: {batch_size: 16}
trainer:
  max_epochs: 60
  strategy:
    class_path: lightning_dopt.FedBuff
    init_args:
      concurrency: 5
      buffer: 3
      speeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  callbacks:
    - class_path: lightning_dopt.TrafficMonitor
      init_args: {mbit: 10, step_seconds: 0.5}
