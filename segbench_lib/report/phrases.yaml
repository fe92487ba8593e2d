# The report's words for the names that analysis and the records use. Every template can read these.

# The questions of analysis/verdicts.py.
SUBJECTS:
  quality: quality
  training_speed: training speed
  time_to_target: time to target
  inference_speed: inference speed
  latency: latency
  memory: memory
  training_cost: training cost
  inference_cost: inference cost
  first_epoch: time to a first epoch

# The reasons for which a side may be faster than it was measured to be, and those that more runs can cure.
SLOWED: [disturbed, unsteady, host-bound]
NOISY:
  noise: the runs vary too much
  one run: one run cannot show so small a difference
  too few seeds: there are too few seeds

# The groups of columns in analysis/tables.py.
GROUPS:
  quality: quality scores
  throughput: training throughput
  target: time to target
  step: batch times
  inference: inference speed
  latency: latency
  memory: memory
  energy: energy
  warm_up: warm-up

# What each check of analysis/validity.py looks for, in the order of its rules.
CHECKS:
  above the peak: A rate would need more arithmetic than the device can do, so no verdict uses it.
  contradicted by wall time: Two clocks disagree, so no verdict uses either.
  scores restated: A record's stated mIoU does not follow from its own confusion matrix. The recomputed score is shown.
  disturbed:
    Other work on the machine competed with a run. Quiet runs take its place; without any, its speed is a lower bound.
  disturbed autotuning:
    Other work slowed settings that the tuned recipe then passed over, so the device may be faster. REDO=1 times them
    again; once a full run has used that choice, only that of make report does.
  unsteady: Speed changed within or between runs, so it is a lower bound.
  host-bound: Epochs ran far below the bare step's rate, so their speed is a lower bound on the device's.
  leakage: Test images overlap or nearly repeat training ones, so every configuration's scores are too kind.
  not a true peak: The recorded peak is not the most that training held, so no verdict uses it.
  parity: Outputs or gradients differ from float64 on the CPU, so the configuration wins nothing.
  lower quality: A configuration's mIoU is clearly worse than a rival's, so it wins nothing.
  too few seeds: With fewer than three seeds, luck is hard to tell from a difference.
  restarted: A record adds up the warm-ups of its restarts.
  measured differently: An earlier release measured a figure in another way than its rivals, so no verdict uses it.
  unlearned classes: A class in the test split is never found (a note only).

# The switches of a recipe.
SWITCHES:
  channels_last: channels last
  kernel_search: kernel search
  fused_optimizer: fused optimiser
  step_marks: step marks
  graphs: device graphs for inference
  training_graphs: device graphs for training
  bucket_views: gradients in the exchange buffers
  skip_bias: no bias before batch norm
  pad_channels: padded channels
  as_products: head and upsampling as matrix products
  fold_norm: folded batch norm
  fuse_relu: fused ReLU
  static_shapes: one batch shape

DATA_ORIGINS: {generated: not real, files: "the user's files", kaggle: from Kaggle}
LOSSES: {cross_entropy: cross-entropy, dice: Dice loss, cross_entropy+dice: cross-entropy plus Dice}
SCHEDULES: {plateau: halved after 3 epochs without a lower validation loss, cosine: cosine decay}
CURVES: {loss: Loss, pixel_accuracy: Pixel accuracy, mean_iou: Mean IoU, f1: Mean F1}

SWEEP_PARTS:
  batch: Batch size
  resolution: Resolution
  steps: From reference to tuned, one change at a time
  input: Input pipeline
  models: Models

# The diagram of the Bayesian search: its boxes, and its arrows back from one box to another.
SEARCH_STEPS:
  - [Propose, what a model of the cost would learn most from]
  - [Train, "to the target, or until hopeless"]
  - [Evaluate, "the model's best, rerun if in doubt"]
  - [Report, "the best, on fresh seeds"]
SEARCH_LOOPS:
  - [1, 0, "inner loop: next trial"]
  - [2, 0, "outer loop: a gain over 1% refines the space"]
