# The keys in the files that the first release's runs wrote, for each run in runs.py. More may be added.
# Written by make_stored.py, which gives the command. Settings that come unchanged from transformers are left out.
drawn_ahead:
  checkpoint-3/checkpoint.json: [files, format_version, ranks, rows_per_step, samples, settings, zero_stage]
  config.yaml: [allow_urls, answer_format, attn_implementation, bf16, completion_prefix, dataloader_num_workers, dataset_name,
    dataset_split, dataset_train_split, deepspeed, divergence, divergence_clip, divergence_method, divergence_top_k, dry_run,
    dry_run_gpus, dry_run_rows, encoding, eval_jsonl_path, eval_on_start, eval_ratio, eval_steps, eval_strategy, feedback_func,
    field_map, fps, frame_cache_dir, frame_cache_gb, frames_fps, freeze_vision, gradient_accumulation_steps, gradient_checkpointing,
    include_answer, include_reasoning, include_temporal_text, include_temporal_video, jsd_beta, jsonl_path, leak_phrases,
    learning_rate, log_rollouts, logging_steps, lora_alpha, lora_dropout, lora_r, lora_target_modules, max_completion_length,
    max_eval_samples, max_frames, max_pixels, max_prompt_length, max_skipped_ratio, max_temporal_segments, max_train_samples,
    max_video_tokens, min_pixels, model_name_or_path, num_generations, num_train_epochs, output_dir, overwrite_output_dir,
    per_device_train_batch_size, point_frames_count, point_frames_range, prompt_template, recompute_layers, report_to,
    resume_from_checkpoint, rollout_batch_size, rows_per_step, save_steps, save_total_limit, sibling_context, steps_per_generation,
    stop_on_warning, teacher, teacher_context_field, teacher_ema_rate, teacher_frame_max_pixels, teacher_model_path, temperature,
    temporal_frames_count, torch_dtype, use_peft, video_base_dir, video_extension, video_timeout, warmup_ratio, warmup_steps]
  metrics.jsonl: [answer_divergence, completion_length, context_leak_rate, context_truncated, data_seconds, encode_seconds,
    entropy, epoch, grad_norm, js_divergence, learning_rate, loss, peak_memory_gb, prompt_length, rollout_accuracy, rollout_seconds,
    rows, rows_without_context, skipped_rows, step, step_seconds, student_seconds, teacher_entropy, teacher_prompt_length,
    teacher_seconds, thinking_length, tokens_per_second, truncated_rate, update_seconds]
  rollouts.jsonl: [answer, completion, completion_ids, frames, frames.file, frames.seconds, generation, id, score, step,
    student_prompt, teacher_frames, teacher_prompt, teacher_top, token_divergence, tokens]
  skipped.jsonl: [file, id, line, reason]
  warnings.jsonl: []
driving:
  config.yaml: [allow_urls, answer_format, attn_implementation, bf16, command_ratio, completion_prefix, data_dir, dataloader_num_workers,
    dataset_name, dataset_split, dataset_train_split, deepspeed, dry_run, dry_run_gpus, dry_run_rows, encoding, eval_data_dir,
    eval_jsonl_path, eval_on_start, eval_ratio, eval_steps, eval_strategy, field_map, fps, frame_cache_dir, frame_cache_gb,
    frames_fps, freeze_vision, gradient_accumulation_steps, gradient_checkpointing, image_base_dir, instruction_ratio,
    jsonl_path, learning_rate, log_rollouts, logging_steps, lora_alpha, lora_dropout, lora_r, lora_target_modules, max_completion_length,
    max_eval_samples, max_frames, max_pixels, max_prompt_length, max_skipped_ratio, max_train_samples, max_video_tokens,
    min_pixels, model_name_or_path, num_generations, num_train_epochs, output_dir, overwrite_output_dir, per_device_train_batch_size,
    prompt_template, recompute_layers, report_to, resume_from_checkpoint, rollout_batch_size, route_encoder, rows_per_step,
    save_steps, save_total_limit, speed_as_text, stop_on_warning, teacher_context_field, temperature, torch_dtype, use_cot,
    use_peft, variant, video_base_dir, video_extension, video_timeout, warmup_ratio, warmup_steps]
  driving.json: [design, format_version, pixels]
  metrics.jsonl: [commentary_rows, completion_length, cross_entropy, data_seconds, driving_rows, epoch, eval_ade, eval_ade_constant_velocity,
    eval_ade_shuffled_targets, eval_fde, eval_fde_constant_velocity, eval_fde_shuffled_targets, eval_instruction_followed_rate,
    eval_question_accuracy, eval_route_ade, eval_route_ade_constant_velocity, eval_route_fde, eval_route_fde_constant_velocity,
    eval_rows, eval_safe_followed_rate, eval_skipped_rows, eval_unsafe_refused_rate, grad_norm, instruction_rows, learning_rate,
    loss, peak_memory_gb, prompt_length, question_rows, route_loss, rows, skipped_rows, speed_loss, step, step_seconds,
    student_seconds, tokens_per_second, update_seconds]
  rollouts.jsonl: [completion, id, step, student_prompt]
  skipped.jsonl: []
  warnings.jsonl: []
driving_evaluation:
  predictions.jsonl: [id, replies, replies.asked, replies.right, replies.text, route, scores, text, waypoints]
  result.json: [ade, ade_constant_velocity, ade_shuffled_targets, fde, fde_constant_velocity, fde_shuffled_targets, instruction_followed_rate,
    question_accuracy, route_ade, route_ade_constant_velocity, route_fde, route_fde_constant_velocity, rows, safe_followed_rate,
    skipped_rows, unsafe_refused_rate]
  skipped.jsonl: []
driving_predictions:
  predictions.jsonl: [id, picture, route, text, waypoints]
  skipped.jsonl: []
ema:
  checkpoint-3/checkpoint.json: [files, format_version, ranks, rows_per_step, samples, settings, zero_stage]
  config.yaml: [allow_urls, answer_format, attn_implementation, bf16, completion_prefix, dataloader_num_workers, dataset_name,
    dataset_split, dataset_train_split, deepspeed, divergence, divergence_clip, divergence_method, divergence_top_k, dry_run,
    dry_run_gpus, dry_run_rows, encoding, eval_jsonl_path, eval_on_start, eval_ratio, eval_steps, eval_strategy, feedback_func,
    field_map, fps, frame_cache_dir, frame_cache_gb, frames_fps, freeze_vision, gradient_accumulation_steps, gradient_checkpointing,
    include_answer, include_reasoning, include_temporal_text, include_temporal_video, jsd_beta, jsonl_path, leak_phrases,
    learning_rate, log_rollouts, logging_steps, lora_alpha, lora_dropout, lora_r, lora_target_modules, max_completion_length,
    max_eval_samples, max_frames, max_pixels, max_prompt_length, max_skipped_ratio, max_temporal_segments, max_train_samples,
    max_video_tokens, min_pixels, model_name_or_path, num_generations, num_train_epochs, output_dir, overwrite_output_dir,
    per_device_train_batch_size, point_frames_count, point_frames_range, prompt_template, recompute_layers, report_to,
    resume_from_checkpoint, rollout_batch_size, rows_per_step, save_steps, save_total_limit, sibling_context, steps_per_generation,
    stop_on_warning, teacher, teacher_context_field, teacher_ema_rate, teacher_frame_max_pixels, teacher_model_path, temperature,
    temporal_frames_count, torch_dtype, use_peft, video_base_dir, video_extension, video_timeout, warmup_ratio, warmup_steps]
  metrics.jsonl: [answer_divergence, completion_length, context_leak_rate, context_truncated, data_seconds, encode_seconds,
    entropy, epoch, eval_accuracy, eval_rows, eval_skipped_rows, eval_teacher_accuracy, eval_teacher_truncated_rate, eval_truncated_rate,
    grad_norm, js_divergence, learning_rate, loss, peak_memory_gb, prompt_length, rollout_accuracy, rollout_seconds, rows,
    rows_without_context, skipped_rows, step, step_seconds, student_seconds, teacher_entropy, teacher_prompt_length, teacher_seconds,
    thinking_length, tokens_per_second, truncated_rate, update_seconds]
  rollouts.jsonl: [answer, completion, completion_ids, frames, frames.file, frames.seconds, generation, id, score, step,
    student_prompt, teacher_frames, teacher_frames.file, teacher_frames.seconds, teacher_prompt, teacher_top, token_divergence,
    tokens]
  skipped.jsonl: [file, id, line, reason]
  warnings.jsonl: [kind, message, step]
evaluation:
  predictions.jsonl: [answer, category, file, forced, id, prediction, prompt_opened_thought, response, score, truncated]
  skipped.jsonl: [file, id, line, reason]
  summary.json: [accuracy, by_category, by_file, forced, interval, rows, settings, skipped, truncated, unanswered]
grpo:
  checkpoint-3/checkpoint.json: [files, format_version, ranks, rows_per_step, samples, settings, zero_stage]
  config.yaml: [allow_urls, answer_format, attn_implementation, beta, bf16, completion_prefix, dataloader_num_workers,
    dataset_name, dataset_split, dataset_train_split, deepspeed, distillation_weight, divergence, divergence_clip, divergence_method,
    divergence_top_k, dry_run, dry_run_gpus, dry_run_rows, encoding, epsilon, eval_jsonl_path, eval_on_start, eval_ratio,
    eval_steps, eval_strategy, feedback_func, field_map, fps, frame_cache_dir, frame_cache_gb, frames_fps, freeze_vision,
    gradient_accumulation_steps, gradient_checkpointing, include_answer, include_reasoning, include_temporal_text, include_temporal_video,
    jsd_beta, jsonl_path, leak_phrases, learning_rate, log_rollouts, logging_steps, lora_alpha, lora_dropout, lora_r,
    lora_target_modules, loss_reduction, max_completion_length, max_eval_samples, max_frames, max_pixels, max_prompt_length,
    max_skipped_ratio, max_temporal_segments, max_train_samples, max_video_tokens, min_pixels, model_name_or_path, num_generations,
    num_iterations, num_train_epochs, output_dir, overwrite_output_dir, per_device_train_batch_size, point_frames_count,
    point_frames_range, prompt_template, recompute_layers, report_to, resume_from_checkpoint, reward_funcs, reward_weights,
    rollout_batch_size, rows_per_step, save_steps, save_total_limit, sibling_context, steps_per_generation, stop_on_warning,
    teacher, teacher_context_field, teacher_ema_rate, teacher_frame_max_pixels, teacher_model_path, temperature, temporal_frames_count,
    torch_dtype, use_bias_correction_kl, use_peft, video_base_dir, video_extension, video_timeout, warmup_ratio, warmup_steps]
  metrics.jsonl: [advantages, advantages_abs, clip_ratio, completion_length, data_seconds, encode_seconds, entropy, epoch,
    eval_accuracy, eval_rows, eval_skipped_rows, eval_truncated_rate, frac_reward_zero_std, grad_norm, kl, learning_rate,
    loss, peak_memory_gb, policy_loss, prompt_length, reference_seconds, reward, reward_mean, reward_seconds, reward_std,
    rewards/letters, rollout_accuracy, rollout_seconds, rows, skipped_rows, step, step_seconds, student_seconds, thinking_length,
    tokens_per_second, truncated_rate, update_seconds]
  rollouts.jsonl: [advantage, answer, completion, completion_ids, frames, frames.file, frames.seconds, generation, id,
    reward, score, step, student_prompt]
  skipped.jsonl: [file, id, line, reason]
  warnings.jsonl: []
lora:
  checkpoint-3/checkpoint.json: [files, format_version, ranks, rows_per_step, samples, settings, zero_stage]
  config.yaml: [allow_urls, answer_format, attn_implementation, bf16, completion_prefix, dataloader_num_workers, dataset_name,
    dataset_split, dataset_train_split, deepspeed, divergence, divergence_clip, divergence_method, divergence_top_k, dry_run,
    dry_run_gpus, dry_run_rows, encoding, eval_jsonl_path, eval_on_start, eval_ratio, eval_steps, eval_strategy, feedback_func,
    field_map, fps, frame_cache_dir, frame_cache_gb, frames_fps, freeze_vision, gradient_accumulation_steps, gradient_checkpointing,
    include_answer, include_reasoning, include_temporal_text, include_temporal_video, jsd_beta, jsonl_path, leak_phrases,
    learning_rate, log_rollouts, logging_steps, lora_alpha, lora_dropout, lora_r, lora_target_modules, max_completion_length,
    max_eval_samples, max_frames, max_pixels, max_prompt_length, max_skipped_ratio, max_temporal_segments, max_train_samples,
    max_video_tokens, min_pixels, model_name_or_path, num_generations, num_train_epochs, output_dir, overwrite_output_dir,
    per_device_train_batch_size, point_frames_count, point_frames_range, prompt_template, recompute_layers, report_to,
    resume_from_checkpoint, rollout_batch_size, rows_per_step, save_steps, save_total_limit, sibling_context, steps_per_generation,
    stop_on_warning, teacher, teacher_context_field, teacher_ema_rate, teacher_frame_max_pixels, teacher_model_path, temperature,
    temporal_frames_count, torch_dtype, use_peft, video_base_dir, video_extension, video_timeout, warmup_ratio, warmup_steps]
  metrics.jsonl: [answer_divergence, completion_length, context_leak_rate, context_truncated, data_seconds, encode_seconds,
    entropy, epoch, grad_norm, js_divergence, learning_rate, loss, peak_memory_gb, prompt_length, rollout_accuracy, rollout_seconds,
    rows, rows_without_context, skipped_rows, step, step_seconds, student_seconds, teacher_entropy, teacher_prompt_length,
    teacher_seconds, thinking_length, tokens_per_second, truncated_rate, update_seconds]
  rollouts.jsonl: [answer, completion, completion_ids, frames, frames.file, frames.seconds, generation, id, score, step,
    student_prompt, teacher_frames, teacher_prompt, teacher_top, token_divergence, tokens]
  skipped.jsonl: [file, id, line, reason]
  warnings.jsonl: []
sft:
  checkpoint-3/checkpoint.json: [files, format_version, ranks, rows_per_step, samples, settings, zero_stage]
  config.yaml: [allow_urls, answer_format, attn_implementation, bf16, completion_prefix, dataloader_num_workers, dataset_name,
    dataset_split, dataset_train_split, deepspeed, dry_run, dry_run_gpus, dry_run_rows, encoding, eval_jsonl_path, eval_on_start,
    eval_ratio, eval_steps, eval_strategy, field_map, fps, frame_cache_dir, frame_cache_gb, frames_fps, freeze_vision,
    gradient_accumulation_steps, gradient_checkpointing, include_reasoning, jsonl_path, learning_rate, log_rollouts, logging_steps,
    lora_alpha, lora_dropout, lora_r, lora_target_modules, max_completion_length, max_eval_samples, max_frames, max_pixels,
    max_prompt_length, max_skipped_ratio, max_train_samples, max_video_tokens, min_pixels, model_name_or_path, num_generations,
    num_train_epochs, output_dir, overwrite_output_dir, per_device_train_batch_size, prompt_template, recompute_layers,
    report_to, resume_from_checkpoint, rollout_batch_size, rows_per_step, save_steps, save_total_limit, stop_on_warning,
    teacher_context_field, temperature, torch_dtype, use_peft, video_base_dir, video_extension, video_timeout, warmup_ratio,
    warmup_steps]
  metrics.jsonl: [completion_length, cross_entropy, data_seconds, epoch, eval_accuracy, eval_rows, eval_skipped_rows,
    eval_truncated_rate, grad_norm, learning_rate, loss, peak_memory_gb, prompt_length, rows, skipped_rows, step, step_seconds,
    student_seconds, tokens_per_second, update_seconds]
  rollouts.jsonl: [completion, completion_ids, id, step, student_prompt]
  skipped.jsonl: [file, id, line, reason]
  warnings.jsonl: []
