#!lua flags=allow-oom
-- Retires the worker id in ARGV[1]. The last member to leave takes the index with it. ARGV[2] is the directory.
retire(ARGV[1])
if #review_members() == 0 then
  redis.call('UNLINK', ENTRIES, MEMBERS)
  redis.pcall('HDEL', ARGV[2], MEMBERS)
end
