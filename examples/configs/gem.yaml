# Five pixel-permuted tasks in one run. max_epochs is tasks x epochs_per_task.
model:
  network: deep_mlp
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.1}
data:
  class_path: datamodules.PermutedTasks
  init_args: {tasks: 5, epochs_per_task: 1, batch_size: 10, normalize: false}
trainer:
  max_epochs: 5
  reload_dataloaders_every_n_epochs: 1
  strategy:
    class_path: lightning_dopt.GEM
    init_args:
      epochs_per_task: 1
      margin: 0.5
      memory:
        class_path: lightning_dopt.EpisodicMemory
        init_args: {per_task: 128, batch_size: 128}
  callbacks:
    - class_path: lightning_dopt.ContinualMonitor
      init_args: {metric: val_acc, epochs_per_task: 1}
