"""One decoder driven by a list of layer kinds, a small file per family, and the loading of checkpoints."""
