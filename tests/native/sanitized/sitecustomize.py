"""Makes Python, and each Python that a test starts, import the core that `scripts/sanitize` built."""

import os
import sys
from importlib.util import spec_from_file_location


class SanitizedCore:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "treadle._native._core":
            return spec_from_file_location(name, os.environ["TREADLE_SANITIZED_CORE"])
        return None


sys.meta_path.insert(0, SanitizedCore)
