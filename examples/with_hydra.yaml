seed: 0
data:
  _target_: datamodules.ImageData
  dataset: digits
model:
  _target_: models.Classifier
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.05, momentum: 0.9}
strategy:
  _target_: lightning_dopt.DiLoCo
  workers: 8
  period: 10
  compression: null
  fragments: [["network.1.*"], ["network.3.*"]]
  outer_optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.7, momentum: 0.5}
  partition: {_target_: lightning_dopt.Dirichlet, alpha: 1.0}
trainer:
  max_epochs: 20
  devices: 1
