# Goes after gem.yaml: the same tasks, with one constraint for all of the past.
trainer:
  strategy:
    class_path: lightning_dopt.AGEM
    init_args:
      epochs_per_task: 1
      memory:
        class_path: lightning_dopt.EpisodicMemory
        init_args: {per_task: 128, batch_size: 128}
