"""Loading a checkpoint's optimizer also restores its old learning rate, betas and decay. This brings back the new."""

import warnings

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from open_r1_video.engine import zero

_SETTINGS = ("weight_decay", "betas", "eps", "initial_lr")


class Hyperparameters:
    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        """Takes them from an optimizer and a scheduler that were just made from the run's settings."""
        self.optimizer, self.scheduler = optimizer, scheduler
        self._groups = [{name: group[name] for name in _SETTINGS if name in group} for group in optimizer.param_groups]
        self._clipping = zero.clipping(optimizer)

    def restore(self, old_rate: float, new_rate: float) -> None:
        """After the checkpoint is loaded. The schedule goes on as if it had had these settings all along."""
        groups, scheduler = self.optimizer.param_groups, self.scheduler
        for group, fresh in zip(groups, self._groups, strict=True):
            group.update(fresh)
        zero.set_clipping(self.optimizer, self._clipping)
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
            scheduler.last_epoch -= 1
            with warnings.catch_warnings(action="ignore"):  # of stepping before the optimizer has
                scheduler.step()
        elif not zero.repeat_scheduler_step(scheduler):  # one that adapts to a metric keeps the cuts that it has made
            for group in groups:
                group["lr"] = group["lr"] * new_rate / old_rate if old_rate else new_rate
