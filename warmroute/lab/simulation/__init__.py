"""The real placement, scheduler and block manager under a virtual clock."""
