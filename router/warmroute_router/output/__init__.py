"""What comes back from workers, on its way to the caller: choices, relayed events and usage."""
