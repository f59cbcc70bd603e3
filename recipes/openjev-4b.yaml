# OpenJev-4B's two stages, for 8 GPUs: 8 x 32 x 4 = 1,024 decisions in an update.
#   accelerate launch --config_file recipes/fsdp2.yaml -m openjev train shenjunhao/OpenJevData-140k \
#       --config recipes/openjev-4b.yaml --output openjev-4b
model: Qwen/Qwen3.5-4B
family: branch
head: {set_dim: 512, set_layers: 2, set_heads: 8, ffn_dim: 2048}
split: SFT
rl_split: RL
save_dtype: bfloat16

# The release trained on every row and kept a temperature of 1. For that, set both shares to 0.
test_share: 0.01
calibration_share: 0.01

training:
  lora_rank: 0
  frozen_layers: 0
  max_options: null
  num_train_epochs: 1
  per_device_train_batch_size: 32
  gradient_accumulation_steps: 4
  learning_rate: 4e-6
  head_learning_rate: 4e-5
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 10
  weight_decay: 0.01
  max_grad_norm: 1.0
  bf16: true
  gradient_checkpointing: true
  seed: 20260923
  logging_steps: 1
  save_steps: 20

rl: reinforce
replay_share: 0.25
rl_training:
  learning_rate: 7.5e-7
  head_learning_rate: 7.5e-6
  warmup_steps: 5
