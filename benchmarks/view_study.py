"""A teacher with a better view against SFT, a teacher told the answer, and GRPO, on pretrained SmolVLM2 and a CPU.

Other flags go to the trainers. Runs are kept in --work, so a study that was cut off goes on. See docs/results.md.
"""

from collections.abc import Sequence
from pathlib import Path

from study_tasks import brief_ball as task
from trials import command
from trials.jobs import Probe
from trials.methods import Method
from trials.plan import Study

from open_r1_video import cli

SETTINGS = {
    "prompt_template": "{question}",
    "max_completion_length": 8,
    "force_answer": False,
    "temperature": 0.5,  # at 1 this small model rambles, and many replies never come to a colour
    "max_frames": task.SECONDS,
    "max_pixels": 128**2,
    "score_func": f"{task.__name__}:score",
    "reward_funcs": ["accuracy"],
    "attn_implementation": "sdpa",
    "use_peft": True,
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 64,
    "per_device_eval_batch_size": 32,
    "dataloader_num_workers": 0,
    "report_to": "none",
}
_TOLD = {"teacher": "frozen", "sibling_context": "never", "divergence": "jsd"}
_BOTH = {**_TOLD, "teacher_video": "evidence", "teacher_max_pixels": task.SIDE**2}
_VIEW = {**_BOTH, "include_answer": False}
METHODS = {
    "view": Method("SDPO, a better view", "sdpo", _VIEW, rows="unlabelled"),
    "sft_teacher": Method("SFT on that teacher's replies", "sft", {}, imitates="view"),
    "sft": Method("SFT on the answers", "sft", {}, rows="sft"),
    "told": Method("SDPO, told the answer", "sdpo", _TOLD),
    "both": Method("SDPO, the view and the answer", "sdpo", _BOTH, rate_of="view"),
    "grpo": Method("GRPO", "grpo", {}, one_seed=True),
    "route": Method("GRPO, `route`", "grpo", {**_VIEW, "distillation_mode": "route"}, rate_of="grpo", one_seed=True),
    "reweight": Method(
        "GRPO, `reweight`", "grpo", {**_VIEW, "distillation_mode": "reweight"}, rate_of="grpo", one_seed=True
    ),
    "sum": Method("GRPO, `sum`", "grpo", {**_VIEW, "distillation_weight": 1.0}, rate_of="grpo", one_seed=True),
}
PARTS = (("view", "sft_teacher", "sft"), ("told", "both"), ("grpo", "route", "reweight", "sum"))
_READING_TOKENS = 16  # it answers in a sentence


def main(argv: Sequence[str] | None = None) -> None:
    defaults = {"max_steps": 48, "search_steps": 32, "eval_steps": 16, "learning_rate": 2e-3}
    parser = command.make_parser(__doc__, METHODS, work=Path("output/view_study"), **defaults)
    args, given = command.parse(parser, argv, fixed=(*_VIEW, "distillation_mode"))
    data = args.work / "data"
    task.write(data)
    settings = {
        **SETTINGS,
        "model_name_or_path": args.model_name_or_path,
        "video_base_dir": str(data),
        "feature_cache_dir": str(args.work / "features"),
        "frame_cache_dir": str(args.work / "frames"),
        **given,
    }
    files = {name: data / f"{name}.jsonl" for name in ("train", "unlabelled", "sft", "validation", "test")}
    probes = {"Reading": Probe(str(data / "reading.jsonl"), _READING_TOKENS)}
    command.run(Study(METHODS, settings, files, probes, ["study_tasks.small_model:drop_timestamps"], PARTS), args)


if __name__ == "__main__":
    cli.run(main)
