"""The networks. Each built-in one maps float images [N, 3, H, W] in 0..1 to logits [N, classes, H, W]."""

from segbench_lib.models._build import build_model, describe, examine, first_network
from segbench_lib.models._chance import FixedDraws, generator_states, seed_all, seeded
from segbench_lib.models._own_code import import_function, refresh_code, source_digest
from segbench_lib.models._rewrites import can_rewrite, folded, refresh, rewrite
from segbench_lib.models._segmenter import Segmenter, enlarged
from segbench_lib.models._weights import weights_file

__all__ = ["build_model"]
