"""The quirks of the benchmarks' official formats."""
