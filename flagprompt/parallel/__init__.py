"""Distributed jobs: process groups, tensor parallelism, ZeRO's config, and loading and scoring across the ranks.

DeepSpeed is imported only by `backend`, which is itself imported only by a launched job.
"""
