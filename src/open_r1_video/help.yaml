# Each command's --help: the class of its settings, an introduction, and its usual flags under their titles.
# Defaults and descriptions come from that class's fields.

shared:
  - &rows {Model and data: model_name_or_path jsonl_path video_base_dir eval_ratio output_dir config}
  - &frames {What the model sees: fps max_frames max_video_tokens prompt_template}
  - &replies {Replies: max_completion_length use_vllm}
  - &training
    Training: use_peft learning_rate num_train_epochs rows_per_step per_device_train_batch_size deepspeed
      resume_from_checkpoint dry_run
  - &driving_rows {Rows: data_dir jsonl_path image_base_dir}

sdpo:
  settings: trainer.sdpo_trainer:SDPOConfig
  text: |
    Example:
      open-r1-video sdpo --model_name_or_path Qwen/Qwen3-VL-2B-Instruct \
          --jsonl_path rows.csv --use_peft true --eval_ratio 0.1 --output_dir output/sdpo

    Train by on-policy self-distillation: the model answers, and learns from a copy
    of itself that is shown more, such as the answer or a closer look at the video.
  flags:
    - *rows
    - Unlabelled videos: video_dir prompts_path
    - *frames
    - The teacher: teacher include_answer include_reasoning teacher_video teacher_fps teacher_max_frames
        teacher_max_pixels teacher_max_video_tokens divergence
    - *replies
    - *training

grpo:
  settings: trainer.grpo_trainer:GRPOConfig
  text: |
    Example:
      open-r1-video grpo --model_name_or_path Qwen/Qwen3-VL-2B-Instruct \
          --jsonl_path rows.csv --reward_funcs accuracy format --output_dir output/grpo

    Train on rewards: the model answers each row several times, and moves towards
    the replies that scored better. A teacher can add self-distillation.
  flags:
    - *rows
    - *frames
    - Rewards and the teacher: reward_funcs num_generations beta distillation_mode distillation_weight
    - *replies
    - *training

sft:
  settings: trainer.sft_trainer:SFTConfig
  text: |
    Example:
      open-r1-video sft --model_name_or_path Qwen/Qwen3-VL-2B-Instruct \
          --jsonl_path rows.csv --eval_ratio 0.1 --output_dir output/sft

    Train on the replies in the data.
  flags: [*rows, *frames, What it learns: include_reasoning max_completion_length, *training]

evaluate:
  settings: evaluation.config:EvaluateFlags
  text: |
    Examples:
      open-r1-video evaluate --model_name_or_path output/sdpo --jsonl_path test.csv
      open-r1-video evaluate --model_name_or_path output/sdpo --benchmark mvbench
      open-r1-video evaluate --compare output/before output/after

    Score a model, a checkpoint, an adapter or a served model. A run's model is asked
    with that run's frames and prompt, unless a flag says otherwise.
  flags:
    - Model and data: model_name_or_path api_base jsonl_path video_base_dir benchmark max_eval_samples output_dir
    - What to measure: teacher_gap compare settings_from predictions allow_partial mode temperature
    - *frames
    - *replies

ask:
  settings: settings.inference:AskConfig
  text: |
    Examples:
      open-r1-video ask output/sdpo clip.mp4 "What happens?"
      open-r1-video ask output/sdpo clip.mp4 "What happens?" --compare base
      open-r1-video ask output/sdpo rows.csv --output replies.csv

    Ask a model, a run, a checkpoint or an adapter about a video or an image, with
    that run's frames and prompt. Give several questions, or none to type them.
    Only the replies go to standard output.
  flags:
    - Questions: start end chat output video_base_dir
    - Models: compare teacher answer temporal_grounding base_model
    - Replies: max_completion_length temperature
    - *frames

export:
  settings: settings.inference:ExportConfig
  text: |
    Examples:
      open-r1-video export output/sdpo --output_dir my-model
      open-r1-video export output/sdpo/best_checkpoint --output_dir my-model --push_to_hub

    Write a run's, a checkpoint's or an adapter's model for other people: its weights
    with LoRA merged, its processor, prompt and video settings, and a model card.
    None of the run's rows, frames or paths are included.
  flags:
    - Files: output_dir adapter_only base_model torch_dtype overwrite_output_dir
    - The Hub: push_to_hub hub_model_id hub_private_repo

check-data:
  settings: check_data:CheckConfig
  text: |
    Examples:
      open-r1-video check-data rows.csv
      open-r1-video check-data videos --prompts_path prompts.txt

    Find bad rows and videos, with no model. It fails if any row is unusable.
  flags: [Rows: video_base_dir field_map answer_format prompts_path skip_videos export, *frames]

report:
  settings: report:ReportConfig
  text: |
    Examples:
      open-r1-video report output/sdpo
      open-r1-video report output/before output/after --output changes.html

    Write one HTML file: a run's curves, warnings and rollouts, or an evaluation's
    scores. Several folders, or one that holds several, give a comparison.
  flags: [Flags: output max_rollouts swanlab]

preflight:
  settings: preflight:PreflightConfig
  text: |
    Example:
      open-r1-video preflight --output_dir output --min_free_gb 100

    Check a node before a long job: its GPUs, the ranks' connections and the disk.
  flags: [Flags: output_dir min_free_gb timeout]

demo:
  settings: demo:DemoConfig
  text: |
    Example:
      open-r1-video demo --output_dir output/demo

    Teach SmolVLM2-256M a video task by self-distillation, on a CPU, and show its
    accuracy before and after. Any other flag is passed on to sdpo.
  flags: [Flags: output_dir model_name_or_path max_steps with_answers]

drive:
  text: |
    Example:
      open-r1-video drive train --config drive_internvl3_1b --data_dir simlingo

    Driving with language: a frame and numbers in, words and waypoints out.
    Each of these has its own --help:

      train       Train a driving model
      evaluate    Measure its waypoints and its replies
      predict     Draw its waypoints on the frames
      check-data  Count routes, frames and labels, and find faults, with no model
      demo        Train a small one in a simulator, and let it drive

drive train:
  settings: driving.config:DrivingConfig
  text: |
    Example:
      open-r1-video drive train --model_name_or_path OpenGVLab/InternVL3-1B-hf \
          --data_dir simlingo --output_dir output/drive

    Train a model to comment on a scene and to give waypoints.
  flags:
    - Model: model_name_or_path output_dir config use_cot eval_ratio
    - *driving_rows
    - Training: use_peft learning_rate num_train_epochs rows_per_step deepspeed resume_from_checkpoint

drive evaluate:
  settings: driving.config:EvaluationConfig
  text: |
    Example:
      open-r1-video drive evaluate --model_name_or_path output/drive --data_dir held_out

    Measure a driving model's waypoints and replies.
  flags: [Model: model_name_or_path output_dir use_cot max_samples, *driving_rows]

drive predict:
  settings: driving.config:PredictConfig
  text: |
    Example:
      open-r1-video drive predict --model_name_or_path output/drive --jsonl_path new.jsonl

    Draw a driving model's waypoints on the frames, with its replies.
  flags: [Model: model_name_or_path output_dir question instruction max_samples, *driving_rows]

drive check-data:
  settings: driving.checking:CheckConfig
  text: |
    Example:
      open-r1-video drive check-data --data_dir simlingo

    Count routes, frames, labels and rare cases, and name each fault, with no model.
    It fails if any frame is unusable.
  flags: [*driving_rows, Limits: max_samples max_listed]

drive demo:
  settings: driving.simulation.demo:DemoConfig
  text: |
    Example:
      open-r1-video drive demo --output_dir output/demo_drive

    Record a simulator, train a small driving model on a CPU, and let it drive. It
    needs the package's drive extra. Any other flag is passed on to drive train.
  flags: [Flags: output_dir episodes max_steps resume]
