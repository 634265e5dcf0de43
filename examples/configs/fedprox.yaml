# Goes after federated_study.yaml: clients are pulled towards the server's model.
trainer:
  strategy:
    init_args: {proximal_mu: 0.1}
  logger:
    init_args: {name: fedprox}
