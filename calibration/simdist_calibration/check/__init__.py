"""`simdist calibrate check`: predictions beside real training."""
