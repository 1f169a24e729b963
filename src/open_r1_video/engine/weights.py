"""Named sets of weights for passes without gradient, and the one owner of the replica that runs them."""

from pathlib import Path
from typing import NamedTuple

import torch
from accelerate.utils import gather
from peft import PeftModel
from transformers import PreTrainedModel

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.replica import Replica
from open_r1_video.engine.weight_copy import WeightCopy
from open_r1_video.errors import UserError
from open_r1_video.kernels.kernel import use_fused_kernels
from open_r1_video.models.devices import free_bytes
from open_r1_video.models.family import Family
from open_r1_video.models.loading import load_model
from open_r1_video.planning import memory

STUDENT = "student"


class Loaded(NamedTuple):
    """A model that holds a set of weights, until another set is used."""

    model: PreTrainedModel
    family: Family
    is_student: bool  # so the rollouts' key-value cache is valid for it
    has_students_tower: bool  # so the student's vision features are valid for it


class Weights:
    """Every set is named before training begins. All ranks must use them in the same order, as they are sharded."""

    def __init__(self, model: PreTrainedModel | PeftModel, family: Family, args: RunConfig) -> None:
        self.model, self.family, self.args = model, family, args
        use_fused_kernels(args.fused_kernels)
        self.replica = Replica(model, args.compute_dtype, args.device)
        self.tower_trains = any(p.requires_grad and family.in_tower(name) for name, p in model.named_parameters())
        if args.feature_cache_dir:
            if self.tower_trains:  # through a model or an adapter that was given in Python
                raise UserError("feature_cache_dir needs a frozen vision tower, and this one has weights that train")
            family.cache_features(args.feature_cache_dir, args.feature_cache_gb * 1e9)
        self.copies: dict[str, WeightCopy] = {}
        self.memory_is_short = False
        self._sizes = memory.Sizes.of_model(model)
        self._aliases = {STUDENT}
        self._models: dict[str, Loaded] = {}
        self._held: str | None = None  # the set that is in the replica

    def add_alias(self, name: str) -> None:
        """Another name for the weights being trained."""
        self._aliases.add(name)

    def add_copy(self, name: str, ema_rate: float | None = None) -> None:
        """The student's present weights: frozen, or following it as an EMA that checkpoints include."""
        self.copies[name] = WeightCopy(self.model, name, self.args, ema_rate)

    def add_model(self, name: str, path: str, family: Family) -> None:
        """Another checkpoint, frozen and whole on each rank."""
        attention = self.replica.model.config._attn_implementation
        with zero.unsharded(self.args):
            model = load_model(path, self.args.compute_dtype, attention, device=self.args.device)
            # A larger model may pad the same vocabulary further. Those rows stand for no token.
            model.resize_token_embeddings(self.family.config.get_text_config().vocab_size)
        if self.args.feature_cache_dir:
            family.cache_features(self.args.feature_cache_dir, self.args.feature_cache_gb * 1e9)
        self._models[name] = Loaded(model.requires_grad_(False).eval(), family, False, False)

    def use(self, name: str) -> Loaded:
        """Nothing is loaded if the replica already holds that set."""
        if name in self._models:
            return self._models[name]
        name = STUDENT if name in self._aliases else name
        if name != self._held:
            read = zero.whole if name == STUDENT else self.copies[name]
            self._held = None  # in case loading is interrupted
            self.replica.load(read)
            self._held = name
        return Loaded(self.replica.model, self.family, name == STUDENT, name == STUDENT or not self.tower_trains)

    def output_layer(self, name: str) -> torch.Tensor:
        """`[vocab, hidden]`. Unlike the model that `use` gives, it stays valid until the optimizer's next update."""
        return self.use(name).model.get_output_embeddings().weight.data

    def make_room(self, tokens: int, *, first_update: bool) -> None:
        """Before the student's pass, whose largest micro-batch has this many tokens. All ranks must call it.

        What must be loaded again after the update always goes. Frozen weights and the teacher's cost time to bring
        back, so they go only once memory is short on some rank, and from then on at every step.
        """
        self._held = None
        self.replica.release(frozen_too=False)
        if not self.memory_is_short:
            needed = memory.training_bytes(self.family, self.args, self._sizes, tokens, first_update)
            short = needed > memory.SHARE_OF_FREE * free_bytes(self.args.device)
            self.memory_is_short = bool(gather(torch.tensor([int(short)], device=self.args.device)).any())
        if self.memory_is_short:
            self.replica.release(frozen_too=True)
            for each in self.copies.values():
                each.move_to_host()

    def invalidate(self, *, frozen_too: bool = False) -> None:
        """The student has changed. Setting up DeepSpeed or loading a checkpoint may replace even frozen weights."""
        self._held = None
        if frozen_too:
            self.replica.forget_frozen()

    def after_update(self) -> None:
        self.invalidate()
        for each in self.copies.values():
            each.update()

    def save_state(self, folder: Path) -> None:
        for each in () if self.args.save_only_model else self.copies.values():
            each.save(folder)

    def load_state(self, folder: Path) -> None:
        for each in self.copies.values():
            each.load(folder)
