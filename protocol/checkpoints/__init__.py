"""Checkpoints as files: the hub, a folder's contents, its family and its quantization. No weights are loaded here."""
