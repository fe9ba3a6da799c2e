seed_everything: 0
trainer:
  precision: 16-mixed
  plugins:
    - class_path: precision_plugin.AmpPrecision
      init_args:
        loss_scale: dynamic
        init_scale: 65536
        growth_interval: 200
  devices: 1
  max_epochs: 15
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  default_root_dir: runs/digits
  enable_checkpointing: false
resume_precision: bf16-true
