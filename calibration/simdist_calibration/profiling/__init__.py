"""`simdist calibrate model`: a real module, layer by layer."""
