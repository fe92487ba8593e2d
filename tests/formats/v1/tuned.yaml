workers: 2
compile: 'off'
autotune: 'off'
probe_steps: 5
latency_seconds: 0.01
trace: false
model: unet
width: 4
epochs: 4
batch_size: 2
learning_rate: 0.0313
optimizer: adam
momentum: 0.9
weight_decay: 0.0
warmup_epochs: 0.0
schedule: plateau
data: null
generated_frames: 20
generated_height: 48
generated_width: 64
images: null
masks: null
mask_encoding: auto
classes: auto
ignore: null
frame_height: 48
crop_height: 32
crop_width: 48
crops_per_frame: 3
split: frame
keep_given_splits: true
data_seed: 42
export_crops: false
format: 1
name: smoke-tuned
seeds:
- 1
recipes:
- reference
- tuned
compare_models: null
devices: null
skip_cpu: false
cards:
- 1
target_miou: 0.10950437553011463
hardware_table: null
sweep:
  parts:
  - batch
  - resolution
  - steps
  - input
  - models
  batch_sizes:
  - 1
  - 4
  max_batch_size: null
  compiled_batch_sizes: null
  resolutions:
  - 32x48
  - 64x96
  workers:
  - 0
  - 1
  models:
  - unet
  - unetpp
  - segformer
  repeats: 2
  point_seconds: 0.02
  latency_limit_ms: 100.0
tune:
  space:
    learning_rate:
      low: 0.003
      high: 0.05
      log: true
      grid_points: 2
      choices: null
    batch_size:
      low: null
      high: null
      log: false
      grid_points: 3
      choices:
      - 2
      - 4
  strategies:
  - grid
  - random
  - bayesian
  objective: epochs
  recipe: tuned
  max_epochs: null
  evaluations_per_epoch: 2
  trials: 10
  grid_trials: null
  device_hours: null
  round_trials: 4
  confirm_seeds: 2
  judge_seeds: 2
  rule: confirmed
  workers: 1
  seed: 0
environments: {}
cluster: null
