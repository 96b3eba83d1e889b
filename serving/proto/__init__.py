"""The protocol file of `hybridlm.v1`, and the stubs that `make stubs` generates from it."""
