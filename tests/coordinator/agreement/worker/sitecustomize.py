"""With this folder on PYTHONPATH, a worker runs `topics_service` in place of its models."""

import importlib.util
import sys
from pathlib import Path


class _Finder:
    def find_spec(self, name, path, target=None):
        if name == "duoscore.worker.service":
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("topics_service.py"))
        return None


sys.meta_path.insert(0, _Finder())
