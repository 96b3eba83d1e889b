"""SSD token by token in float64: the definition that the fast versions are tested against."""

from functools import partial

from pallas_kernels.recurrent import reference

scan = partial(reference.scan, corrects=False)
decode = partial(reference.decode, corrects=False)
