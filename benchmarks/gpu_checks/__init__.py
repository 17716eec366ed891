"""The checks that benchmarks/gpu.py runs. Each gives rows of figures, in which `right` says whether all was well."""
