# First contact: a small UNet that visibly learns, in under five minutes on two cores.
# These are also the defaults of any key that a parameter file leaves out. See docs/parameters.md.
format: 1

data: null            # a folder, a zip or kaggle:owner/slug; null generates street scenes
frame_height: 96      # taller frames are scaled down to this
crop_height: 64
crop_width: 96
crops_per_frame: 5
split: frame

model: unet
width: 8
epochs: 6
batch_size: 8
learning_rate: 5e-3

seeds: [1, 2, 3]
recipes: [reference, tuned]

tune:
  space:
    learning_rate: {low: 1e-3, high: 3e-2, log: true, grid_points: 3}
    batch_size: [4, 8, 16]
  trials: 26
