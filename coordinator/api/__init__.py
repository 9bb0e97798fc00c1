"""The Python API: `Coordinator` and `Client`, over one base class."""
