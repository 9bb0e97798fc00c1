"""The operations of a pass: each a plain-torch reference beside its fast versions."""
