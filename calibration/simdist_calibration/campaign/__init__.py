"""`simdist calibrate all`: every measurement within a time limit, and one page of the results."""
