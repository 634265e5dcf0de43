# A hundred clients, of whom each joins a round by chance. With so few, the logged dopt/epsilon is large.
model:
  network: linear
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.1}
data:
  init_args: {batch_size: 8}
trainer:
  max_epochs: 50
  strategy:
    class_path: lightning_dopt.PrivateFedAvg
    init_args:
      workers: 100
      sampling_rate: 0.3
      clip: 0.3
      noise_multiplier: 1.0
