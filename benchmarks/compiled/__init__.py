"""What the compiler makes of the engine's steps for a GPU, which need not be there."""
