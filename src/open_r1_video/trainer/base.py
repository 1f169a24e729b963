"""What every trainer shares: the model and its replica, the data, and the shape of an optimizer step."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft import PeftModel

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.errors import UserError, notify
from open_r1_video.models import lora
from open_r1_video.models.examples import Example, ExampleBuilder, Examples
from open_r1_video.models.family import Family
from open_r1_video.models.loading import load_family, stop_ids
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.trainer import zero
from open_r1_video.trainer.chunked_loss import Term, chunked_loss
from open_r1_video.trainer.config import RunConfig, subset
from open_r1_video.trainer.evaluation import measure_accuracy
from open_r1_video.trainer.lifecycle import ManagedTrainer
from open_r1_video.trainer.loader import ReadAhead, TrainLoader
from open_r1_video.trainer.model_setup import check_lora_targets, prepare_model
from open_r1_video.trainer.recompute import Recompute
from open_r1_video.trainer.replica import Replica
from open_r1_video.trainer.run_data import run_data


class VideoTrainer(ManagedTrainer):
    """A subclass gives `prepare_step` and `summed_loss`, and reports each row to `self.step_log`."""

    config_class: type[RunConfig]
    builder_class = ExampleBuilder

    def __init__(
        self,
        model: Any,
        args: RunConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        teacher_context_config: TeacherContextConfig | None = None,
        **settings: Any,
    ) -> None:
        """`settings`, such as `video_base_dir` or `max_pixels`, win over those in `args`."""
        if not isinstance(args, self.config_class | None):
            raise UserError(f"args must be a {self.config_class.__name__}, not a {type(args).__name__}")
        if teacher_context_config:
            settings.update(subset(teacher_context_config, TeacherContextConfig))
        settings["model_name_or_path"] = (
            os.fspath(model) if isinstance(model, str | os.PathLike) else model.name_or_path
        )
        settings["use_peft"] = (
            peft_config is not None or isinstance(model, PeftModel) or settings.get("use_peft") or None
        )
        args = (args or self.config_class()).changed(settings)
        if args.dry_run:
            raise UserError("dry_run is a flag of the command, which then builds no trainer")
        family = load_family(model, processing_class)
        self.check(args, family)
        builder = self.make_builder(args, family)
        train_data, held_out = self.load_data(args, train_dataset, eval_dataset)
        self.samples = {sample.origin.number: sample for sample in train_data.samples}
        if held_out is not None:
            args.plan_evaluation(True)
        for note in (*args.notes, *(f"Warning: {warning}" for warning in train_data.warnings)):
            notify(note)
        self.builder, self.family = builder, builder.family
        model = self.make_model(model, args, peft_config)
        self.replica = Replica(model, args.compute_dtype, args.device)
        self.stop_ids = stop_ids(self.replica.model, self.family)
        self.tower_trains = any(p.requires_grad and self.family.in_tower(n) for n, p in model.named_parameters())

        options = {"train_dataset": train_data, "eval_dataset": held_out, "optimizers": optimizers}
        super().__init__(model, args, callbacks, processing_class=family.processor, **options)
        self.loss_is_scaled_for_ga = True  # `compute_loss` divides by the whole step's tokens
        self.recompute = Recompute(self.student, self.family, args, self.accelerator)
        self._ahead = ReadAhead()

    @classmethod
    def check(cls, args: Any, family: Family) -> None:
        """Refuse what can be refused without reading any weights."""
        check_lora_targets(family, args)

    @classmethod
    def load_data(cls, args: Any, train: Any = None, held: Any = None) -> tuple[SampleSet, SampleSet | None]:
        return run_data(args, train, held)

    @classmethod
    def make_builder(cls, args: Any, family: Family) -> Any:
        """It goes to the loader's workers, so it gets plain settings: `args` holds the process group."""
        context = TeacherContextConfig(**subset(args.context, TeacherContextConfig))
        return cls.builder_class(family, PromptConfig(**subset(args, PromptConfig)), context)

    def make_model(self, model: Any, args: Any, peft_config: Any) -> Any:
        return prepare_model(model, self.family, args, peft_config)

    def make_loader(self) -> TrainLoader:
        return TrainLoader(Examples(self.train_dataset.samples, self.builder), self.args)

    def longest_row(self, batches: list[list[Example]]) -> int:
        """In tokens, at most."""
        longest = max((len(example.student.ids) for batch in batches for example in batch), default=0)
        return longest + self.args.max_completion_length

    @property
    def student(self) -> Any:
        """The transformers model being trained, with any adapters in place."""
        return lora.without_wrapper(self.model)

    def autocast(self) -> torch.autocast:
        """For the student's pass over fp32 master weights. Under DeepSpeed the weights themselves are 16-bit."""
        dtype = self.args.compute_dtype
        if dtype == torch.float32 or self.is_deepspeed_enabled:
            return torch.autocast(self.args.device.type, enabled=False)
        return torch.autocast(self.args.device.type, dtype)

    def prepare_step(self, batches: list[list[Example]]) -> tuple[list[Any], int]:
        """All work without gradient for one optimizer step: its micro-batches, and this rank's part of the divisor."""
        raise NotImplementedError

    def summed_loss(self, batch: Any) -> torch.Tensor:
        raise NotImplementedError

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """One micro-batch's share of the mean over the whole step, on all ranks."""
        total = zero.call_inside(self.model, model, self.summed_loss, inputs["batch"])
        return total * self.args.world_size / max(num_items_in_batch, 1)  # the ranks' gradients are averaged

    def output_loss(
        self,
        hidden: torch.Tensor,
        terms: Sequence[tuple[Term, Any]],
        temperature: float = 1.0,
        banned: Sequence[int] = (),
    ) -> torch.Tensor:
        head, dtype = self.student.get_output_embeddings(), self.args.compute_dtype

        def loss(states: torch.Tensor) -> torch.Tensor:
            return chunked_loss(states, head.weight, terms, dtype, temperature=temperature, banned=banned)

        return zero.call_inside(head, head, loss, hidden)

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        self.replica.forget_frozen()
        self.replica.load()
        return measure_accuracy(self.replica.model, self.builder, data, self.args)

    def get_train_dataloader(self) -> TrainLoader:
        loader = self.make_loader()
        if not len(loader):
            raise UserError(f"--dataloader_drop_last leaves no batch of the {len(self.train_dataset)} rows")
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> TrainLoader:
        dataloader.batches.start = num_batches
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], int]:
        """Trainer fetches a whole optimizer step here, which lets all of its rollouts share one batch."""
        if self.state.global_step >= self.state.max_steps:  # a finished run was resumed
            self.control.should_training_stop = True
            return [], 0
        self._starting = False
        self.step_log.begin()
        with self.step_log.timing("data"):
            loaded = self._ahead.take(epoch_iterator, num_batches)
        self.step_log.skips += [item for batch in loaded for item in batch if isinstance(item, Skip)]
        batches = [[item for item in batch if not isinstance(item, Skip)] for batch in loaded]
        inputs, tokens = self.prepare_step(batches)
        rows = self.args.per_device_train_batch_size * self.args.num_generations
        self.recompute.plan(rows * self.longest_row(batches))
        total = self.accelerator.reduce(torch.tensor(tokens, device=device), "sum")
        return [{"batch": batch} for batch in inputs], int(total)

    def later_steps(self, count: int) -> list[list[Example]]:
        """This rank's rows of up to `count` steps after the present one, within its epoch."""
        size = self.args.gradient_accumulation_steps
        with self.step_log.timing("data"):
            batches = self._ahead.peek(size * min(count, self.state.max_steps - self.state.global_step - 1))
        steps = (batches[at : at + size] for at in range(0, len(batches), size))
        return [[item for batch in step for item in batch if isinstance(item, Example)] for step in steps]
