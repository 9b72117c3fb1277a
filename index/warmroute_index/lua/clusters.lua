#!lua flags=no-writes
-- Returns the directory's fields and values, in turn. ARGV: the directory.
return redis.call('HGETALL', ARGV[1])
