seed_everything: 0
trainer:
  precision: 32-true
  plugins:
    - class_path: precision_plugin.AmpPrecision
  devices: 1
  max_epochs: 15
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  default_root_dir: runs/digits
  enable_checkpointing: false
resume_precision: 16-mixed
