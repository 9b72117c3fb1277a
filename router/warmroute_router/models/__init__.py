"""One object for each model that a router serves, and what `status` and `explain` say of it."""
