# GPU_TYPE=a100-40gb bash scripts/train_sdpo_7b.sh
# The same run on eight or more A100s of 40 GB, with the optimizer in the hosts' memory.
base: sdpo_7b.yaml
deepspeed: ../ds_configs/zero3_offload.json
per_device_train_batch_size: 1
recompute_layers: all
dry_run_gpu_gb: 40
