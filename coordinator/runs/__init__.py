"""Answering the rows of a file or a table. `pipeline.py` tells the way of a row."""
