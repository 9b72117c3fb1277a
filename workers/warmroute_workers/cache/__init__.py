"""Block bookkeeping and scheduling. Nothing here sees a tensor or does I/O."""
