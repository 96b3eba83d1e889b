"""One decoder driven by a list of layer kinds, and a small file for each family, which reads its config.json."""
