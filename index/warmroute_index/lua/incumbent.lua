#!lua flags=allow-oom
-- Reads which model a cluster's servers ran last, or sets that. ARGV: the hash of all clusters' marks, the marks or ''.
-- It outlasts the members, so that a mirror which starts again takes the same side as before.
if ARGV[2] ~= '' then redis.call('HSET', ARGV[1], MEMBERS, ARGV[2]) end
return redis.call('HGET', ARGV[1], MEMBERS)
