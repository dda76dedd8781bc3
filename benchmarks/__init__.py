"""dgpuread beside its peers, in one run. A suite is a module here with `run(bench)`; see `python -m benchmarks -h`."""
