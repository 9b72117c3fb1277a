#!lua flags=allow-oom
-- Returns the live members and the ids that await a sweep. With no live member there is nothing to keep.
-- ARGV: the directory.
local live, retired = review_members()
if #live == 0 then
  redis.call('UNLINK', ENTRIES, MEMBERS)
  redis.pcall('HDEL', ARGV[1], MEMBERS)
  return {{}, {}}
end
if redis.pcall('HEXISTS', ARGV[1], MEMBERS) == 0 then
  local is_readable, member = pcall(cjson.decode, live[1][2])
  if is_readable then redis.pcall('HSET', ARGV[1], MEMBERS, member.cluster) end
end
return {live, retired}
