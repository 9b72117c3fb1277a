"""A step on a GPU. Only `support` may be imported before it has said that the kernels run."""
