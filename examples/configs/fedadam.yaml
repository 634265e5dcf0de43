# Goes after federated_study.yaml: the server steps with Adam.
trainer:
  strategy:
    init_args:
      server_optimizer:
        class_path: torch.optim.Adam
        init_args: {lr: 0.01, betas: [0.9, 0.99], eps: 1e-3}
  logger:
    init_args: {name: fedadam}
