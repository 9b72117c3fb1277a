"""What every engine of ours shares: jobs, the step loop and its thread. It never sees a tensor."""
