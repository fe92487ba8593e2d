"""A strict stand-in for Intel's bridge. Like the real one, it reads the mode once, on import."""

import os

LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"
