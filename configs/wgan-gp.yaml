seed_everything: 0
trainer:
  precision: 16-mixed
  plugins:
    - class_path: precision_plugin.AmpPrecision
  devices: 1
  max_epochs: 80
  log_every_n_steps: 20
  default_root_dir: runs/wgan-gp
  enable_checkpointing: false
