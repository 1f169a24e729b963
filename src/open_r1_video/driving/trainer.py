"""One-stage instruction tuning: cross-entropy on the assistant's tokens, plus smooth L1 for each head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from PIL import Image
from transformers import set_seed

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.samples import Origin
from open_r1_video.driving import data as driving_data
from open_r1_video.driving import design, evaluation, tasks
from open_r1_video.driving.adaptors import QUERIES, DrivingAdaptor, Waypoints
from open_r1_video.driving.config import DrivingConfig
from open_r1_video.driving.geometry import ROUTE_POINTS, SPEED_POINTS
from open_r1_video.driving.inputs import InputBuilder, Inputs
from open_r1_video.driving.model import DrivingModel
from open_r1_video.driving.scenes import Scene, Trajectory
from open_r1_video.errors import RowError, UserError, one_line
from open_r1_video.models import lora
from open_r1_video.models.examples import Examples
from open_r1_video.models.family import Family
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.trainer import zero
from open_r1_video.trainer.base import VideoTrainer
from open_r1_video.trainer.chunked_loss import TokenTerm
from open_r1_video.trainer.config import subset
from open_r1_video.trainer.evaluation import note_skips
from open_r1_video.trainer.failures import explaining_failed_write
from open_r1_video.trainer.loader import TrainLoader
from open_r1_video.trainer.step_log import RowResult


@dataclass(frozen=True)
class MicroBatch:
    rows: list[Inputs]
    text_weight: float  # the step's rows over its tokens, as the sum is divided by the rows


class DrivingTrainer(VideoTrainer):
    args: DrivingConfig
    config_class = DrivingConfig

    @classmethod
    def check(cls, args: Any, family: Family) -> None:
        super().check(args, family)
        if (start := Path(args.model_name_or_path) / design.DESIGN_FILE).exists():
            design.require_same(start.parent, args.design)

    @classmethod
    def load_data(cls, args: Any, train: Any = None, held: Any = None) -> tuple[SampleSet, SampleSet | None]:
        if isinstance(train, SampleSet):
            return train, held
        if sum(map(bool, (held is not None, args.eval_data_dir or args.eval_jsonl_path, args.eval_ratio))) > 1:
            raise UserError("give only one of --eval_data_dir or --eval_jsonl_path, --eval_ratio and eval_dataset")

        def load(given: Any, folders: Any, files: Any, listed_in: str | None = None) -> SampleSet:
            if given is None:
                found = driving_data.load_scenes(folders, files, args.image_base_dir)
            else:
                found = driving_data.given_scenes(given, args.image_base_dir)
            found.require_usable(args.max_skipped_ratio, listed_in)
            return found

        data = load(train, args.data_dir, args.jsonl_path, args.output_dir if args.should_save else None)
        seed = args.seed if args.data_seed is None else args.data_seed
        if args.eval_ratio:
            held = driving_data.hold_out(data, args.eval_ratio, seed)
        elif held is not None or args.eval_data_dir or args.eval_jsonl_path:
            held = load(held, args.eval_data_dir, args.eval_jsonl_path)
        elif args.eval_strategy != "no" or args.eval_on_start:
            raise UserError(
                "--eval_strategy and --eval_on_start need --eval_data_dir, --eval_jsonl_path or --eval_ratio"
            )
        data.keep_random(args.max_train_samples, seed)
        if held is not None:
            held.keep_random(args.max_eval_samples, seed)
        return data, held

    @classmethod
    def make_builder(cls, args: Any, family: Family) -> Any:
        return InputBuilder(family, args.design, PromptConfig(**subset(args, PromptConfig)))

    def make_model(self, model: Any, args: Any, peft_config: Any) -> Any:
        model = super().make_model(model, args, peft_config)
        backbone = lora.without_wrapper(model)
        set_seed(args.seed)
        adaptors = design.build_adaptors(args.design, self.family)
        if Path(args.model_name_or_path, design.DESIGN_FILE).exists():
            design.load_weights(Path(args.model_name_or_path), adaptors)
        backbone.adaptors = adaptors.to(backbone.device, args.compute_dtype if zero.stage(args) else torch.float32)
        # They have their own file, so that plain transformers still loads the backbone.
        backbone._keys_to_ignore_on_save = {f"adaptors.{name}" for name in adaptors.state_dict()}
        if args.variant == "base":  # never run, and DDP would wait for their gradients
            backbone.get_input_embeddings().requires_grad_(False)
            backbone.get_output_embeddings().requires_grad_(False)
        return model

    def make_loader(self) -> TrainLoader:
        samples = self.train_dataset.samples
        return TrainLoader(Examples(samples, self.builder), self.args, np.ones(len(samples)))

    def prepare_step(self, batches: list[list[Any]]) -> tuple[list[Any], int]:
        args, rows = self.args, []
        mix = tasks.Mix(args.use_cot, args.instruction_ratio, args.command_ratio)
        for seen in (each for batch in batches for each in batch):
            rng = np.random.default_rng([args.seed, self.state.global_step, seen.scene.origin.number])
            task = mix.draw(seen.scene, rng) if args.variant == "language" else tasks.driving(seen.scene)
            try:
                rows.append(self.builder.inputs(seen, task))
            except RowError as error:
                self.step_log.skips.append(Skip(seen.scene.origin, one_line(error)))
        rows.sort(key=lambda row: -len(row.prompt.ids) - len(row.reply))
        counts = torch.tensor([len(rows), sum(len(row.reply) for row in rows)], device=args.device)
        all_rows, all_tokens = self.accelerator.reduce(counts, "sum").tolist()
        size, weight = args.per_device_train_batch_size, all_rows / max(all_tokens, 1)
        return [MicroBatch(rows[at * size : (at + 1) * size], weight) for at in range(len(batches))], len(rows)

    def longest_row(self, batches: list[list[Any]]) -> int:
        seen = max((self.family.token_count(each.visual.size) for batch in batches for each in batch), default=0)
        return 2 * seen + 2 * self.args.max_completion_length + QUERIES  # room for a thumbnail, and the prompt's words

    def summed_loss(self, batch: MicroBatch) -> torch.Tensor:
        rows = batch.rows or [self._blank()]  # a rank without rows still runs every module
        with self.autocast():
            states, predicted = DrivingModel(self.student, self.builder)(rows)
        labels: list[Any] = [row.task.trajectory for row in rows]
        true = Waypoints(*(torch.tensor(np.stack(each)) for each in zip(*labels, strict=True)))
        route, speed = DrivingAdaptor.losses(predicted, true)
        total, text = route.sum() + speed.sum(), torch.zeros(0)
        if states is not None:
            ids = torch.tensor([token for row in rows for token in row.reply], device=states.device)
            likelihood = TokenTerm(ids, lambda log_p, at: -log_p)
            total = total + self.output_loss(states, [(likelihood, batch.text_weight)])
            text = -likelihood.positions()[0].cpu()
        losses = route.tolist(), speed.tolist(), text.split([len(row.reply) for row in rows])
        for row, *own in zip(batch.rows, *losses, strict=False):
            self._record(row, *own)
        return total * bool(batch.rows)

    def held_out_data(self, dataset: Any) -> SampleSet:
        return (
            dataset if isinstance(dataset, SampleSet) else driving_data.given_scenes(dataset, self.args.image_base_dir)
        )

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        args = self.args
        self.replica.forget_frozen()
        self.replica.load()
        trials = evaluation.Trials(data.samples, self.builder, False, args.command_ratio == 1, args.seed)
        share, model = (
            range(args.process_index, len(data), args.world_size),
            DrivingModel(self.replica.model, self.builder),
        )
        sizes = args.per_device_eval_batch_size, args.dataloader_num_workers, args.max_completion_length
        results = gather_object(list(evaluation.run_trials(model, trials, share, *sizes)))
        note_skips(data, results)
        return {**evaluation.summarise(results), "skipped_rows": len(data.skipped)}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder, args = Path(output_dir or self.args.output_dir), self.args
        weights = {name: zero.whole(parameter) for name, parameter in self.student.adaptors.named_parameters()}
        if args.should_save:
            with explaining_failed_write(folder):
                folder.mkdir(parents=True, exist_ok=True)
                design.save(
                    folder, args.design, {"min_pixels": args.min_pixels, "max_pixels": args.max_pixels}, weights
                )
        super().save_model(output_dir, _internal_call)

    def load_state(self, folder: Path) -> None:
        design.require_same(folder, self.args.design)
        design.load_weights(folder, self.student.adaptors)

    def _record(self, row: Inputs, route: float, speed: float, text: torch.Tensor) -> None:
        origin, sums = row.seen.scene.origin, {"route_loss": (route, 1), "speed_loss": (speed, 1)}
        result = RowResult(origin, 0, sums, {"completion_length": len(row.reply), "prompt_length": len(row.prompt.ids)})
        result.counts = {f"{row.task.kind}_rows": 1}
        if row.reply:
            sums["cross_entropy"] = text.sum().item(), len(text)
            if len(self.step_log.rows) < self.args.log_rollouts:
                prompt = self.builder.encode.readable(row.prompt.ids)
                result.sample = {"id": origin.id, "student_prompt": prompt, "completion": row.task.reply}
        self.step_log.rows.append(result)

    def _blank(self) -> Inputs:
        still = Trajectory(np.zeros((ROUTE_POINTS, 2)), np.zeros((SPEED_POINTS, 2)))
        scene = Scene(Origin(0, "blank", None, 0), Image.new("RGB", (64, 64)), 0.0, np.zeros((2, 2)), expert=still)
        return self.builder.inputs(self.builder.look(scene), tasks.driving(scene))
