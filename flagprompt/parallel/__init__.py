"""One job on many ranks: their groups, sharded weights, and scoring across them.

DeepSpeed is imported only by `backend`, and that only by a launched job.
"""
