# Gossip on a ring that runs one way, with one more edge.
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  strategy:
    class_path: lightning_dopt.PushSumSGD
    init_args:
      topology:
        class_path: lightning_dopt.topologies.Graph
        init_args:
          graph: [[0, 1], [1, 2], [2, 3], [3, 0], [0, 2]]
          directed: true
