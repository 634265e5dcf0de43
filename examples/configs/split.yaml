# Split Fashion-MNIST: five tasks of two classes each, with one head and no task label. The memory has a fixed size.
model:
  network: deep_mlp
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.03}
data:
  class_path: datamodules.SplitTasks
  init_args: {dataset: fashion_mnist, tasks: 5, per_task: 2000, batch_size: 10, normalize: false}
trainer:
  max_epochs: 5
  reload_dataloaders_every_n_epochs: 1
  strategy:
    class_path: lightning_dopt.ExperienceReplay
    init_args:
      epochs_per_task: 1
      memory:
        class_path: lightning_dopt.EpisodicMemory
        init_args: {total: 500, per_task: 32, batch_size: 32}
  callbacks:
    - class_path: lightning_dopt.ContinualMonitor
      init_args: {metric: val_acc, epochs_per_task: 1}
