"""The device's side of a step: plan to arrays, the pools, the compiled programs and the sampler."""
