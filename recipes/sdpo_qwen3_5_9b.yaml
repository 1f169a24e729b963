# bash scripts/launch.sh sdpo --config recipes/sdpo_qwen3_5_9b.yaml
# Qwen3.5-9B, fully fine-tuned, on eight or more A100s or H100s of 80 GB. It has never been run on that model.
base: sdpo_qwen3_5_2b.yaml
model_name_or_path: Qwen/Qwen3.5-9B
output_dir: output/sdpo_qwen3_5_9b
deepspeed: ../ds_configs/zero3.json
