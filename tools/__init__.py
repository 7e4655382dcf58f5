"""A regular package, so that no installed package named tools can shadow tools.benchmarks."""
