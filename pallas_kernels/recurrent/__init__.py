"""What the gated delta rule and SSD share. Callers use `gated_delta` or `ssd`, which pass their `Rule` in.

Both take a state [Dk, Dv] for each value head through S = exp(log_gate) * S + k update^T, and put out q S. Everything
here has the gated delta rule's names.
"""
