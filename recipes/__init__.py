"""Scripts to copy, benchmarks, and the generator of the manual's references."""
