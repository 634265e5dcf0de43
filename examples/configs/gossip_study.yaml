# How much does the graph matter? Sixteen workers on fixed shards, under LAMB. It is sized for a GPU.
model:
  network: resnet18  # resnet34, alexnet, densenet121
  pretrained: false
  optimizer:
    class_path: timm.optim.Lamb
    init_args: {lr: 0.01, weight_decay: 0.01}
  warmup: 0.05
  milestones: [0.5, 0.75]
data:
  init_args:
    dataset: cifar10  # cifar100, fashion_mnist, or folder with a root
    batch_size: 64
    drop_last: true
    colour: true
    augment: true
    validation: 0.1
    probe: 2000
trainer:
  max_epochs: 60
  precision: bf16-mixed
  val_check_interval: 50
  check_val_every_n_epoch: null
  strategy:
    class_path: lightning_dopt.DecentralizedSGD
    init_args:
      workers: 16
      partition: iid
      topology: ring  # meshgrid, exponential
      permute: false
      mix_before_update: true  # LAMB's step reads the weights
      mix_buffers: false
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args: {save_dir: lightning_logs, name: gossip_study}
  callbacks:
    - class_path: lightning_dopt.ConsensusMonitor
    - class_path: lightning_dopt.BatchNormRecalibration
    - class_path: lightning.pytorch.callbacks.LearningRateMonitor
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint  # holds all 16 workers, so not at every validation
      init_args: {every_n_train_steps: 500}
