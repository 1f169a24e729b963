# bash scripts/launch.sh sdpo --config recipes/sdpo_qwen3_5_2b.yaml
# Qwen3.5-2B on Video-R2, fully fine-tuned, on A100s or H100s of 80 GB. It has never been run on that model.
base: sdpo_2b.yaml
model_name_or_path: Qwen/Qwen3.5-2B
output_dir: output/sdpo_qwen3_5_2b
chat_template_kwargs:
  enable_thinking: true  # the 2B's template has it off, and the rows' reasoning is for a model that thinks
