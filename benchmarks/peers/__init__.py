"""Other engines, each in a process of its own and on the same weights. None is a dependency."""
