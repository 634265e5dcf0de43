"""Build a run with Hydra: python examples/with_hydra.py strategy.workers=4 strategy.compression=int4"""

import hydra
import lightning.pytorch as pl
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def main(config: DictConfig) -> float:
    pl.seed_everything(config.seed)
    data = instantiate(config.data)
    model = instantiate(config.model, shape=data.shape, outputs=data.outputs)
    trainer = pl.Trainer(strategy=instantiate(config.strategy), **config.trainer)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]["test_acc"]


if __name__ == "__main__":
    main()
