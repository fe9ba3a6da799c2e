seed_everything: 0
trainer:
  precision: bf16-true
  plugins:
    - class_path: precision_plugin.AmpPrecision
  devices: 1
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/lora
  enable_checkpointing: false
model:
  lr: 0.001
