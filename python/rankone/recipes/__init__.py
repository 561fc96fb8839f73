"""The `rankone` command: training runs, comparisons and benchmarks.

The command line and the files that it writes are public. These modules are not.
"""
