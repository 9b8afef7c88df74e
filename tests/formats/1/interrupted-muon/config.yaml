seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
    class_path: tests.own_classes.Interrupt
    init_args:
      name: SIGINT
  fast_dev_run: false
  max_epochs: 6
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: evolens.training.genome.GenomeClassifier
  init_args:
    genome: C3,2,4 C3,2,4 P2,2 F8
    padding: half
    batch_norm: true
    muon: true
    lr: 0.008
    weight_decay: 0.05
    label_smoothing: 0.1
    schedule: one_cycle
    sgd_after: null
    ema: null
data:
  class_path: evolens.training.datamodule.ImageData
  init_args:
    batch_size: 8
    augment: none
    strength: 1.0
    balance: 0.0
    epoch_fraction: 1.0
    root: /tmp/evolens/parts
    builtin: mnist
    size: null
    letterbox: false
    channels: null
    roi: null
    bit_depth: null
    normal: null
    group_by: null
    val_fraction: 0.1
    test_fraction: 0.2
    split_seed: 0
    earlier: null
monitor: null
checkpoint_every: 10
max_escape: null
rescue: auto
