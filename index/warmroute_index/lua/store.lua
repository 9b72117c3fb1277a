#!lua
-- Names a worker as a holder of blocks. This is the one script that a full Redis refuses.
return apply_batch(true)
