#!lua flags=allow-oom
-- Takes a worker off the holders of blocks.
return apply_batch(false)
