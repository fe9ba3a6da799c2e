seed_everything: 0
trainer:
  precision: 16-mixed
  plugins:
    - class_path: precision_plugin.AmpPrecision
  devices: 1
  max_epochs: 60
  log_every_n_steps: 20
  default_root_dir: runs/dcgan
  enable_checkpointing: false
