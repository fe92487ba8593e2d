"""The networks. Each built-in one maps float images [N, 3, H, W] in 0..1 to logits [N, classes, H, W].

unet, segformer     the built-in networks; layers.py has the UNets' layers
build               makes the network that the settings name, checks it and counts its FLOPs
user_code           imports a user's own network or loss
segmenter           gives every network the same input and output
pretrained          loads first weights
fusion              rewrites a UNet to run faster and compute the same
randomness          seeds, and random draws that are the same on every device
"""

from segbench_lib.models.build import build_model, describe, examine, initial_network
from segbench_lib.models.fusion import can_rewrite, fold_batch_norm, refresh_folded, rewrite
from segbench_lib.models.pretrained import weights_file
from segbench_lib.models.randomness import FixedDraws, generator_states, seed_all, seeded
from segbench_lib.models.segmenter import Segmenter, upsample_logits
from segbench_lib.models.user_code import import_function, refresh_code, source_digest

__all__ = ["build_model"]
