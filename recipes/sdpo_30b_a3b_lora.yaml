# bash scripts/launch.sh sdpo --config recipes/sdpo_30b_a3b_lora.yaml
# Qwen3-VL-30B-A3B with LoRA on its attention, on eight A100s or H100s of 80 GB. It has never been run on that model.
# ZeRO-2, since each GPU holds the whole model for rollouts anyway, and the student can share it.
base: sdpo_2b_lora.yaml
model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Thinking
output_dir: output/sdpo_30b_a3b_lora
dry_run_gpu_gb: 80
