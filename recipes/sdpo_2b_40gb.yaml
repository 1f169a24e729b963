# GPU_TYPE=a100-40gb bash scripts/train_sdpo_2b.sh
# The same run on two or more A100s of 40 GB.
base: sdpo_2b.yaml
deepspeed: ../ds_configs/zero3.json
rollout_batch_size: 8
recompute_layers: all
dry_run_gpu_gb: 40
