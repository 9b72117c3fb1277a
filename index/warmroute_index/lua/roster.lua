#!lua flags=allow-oom
-- Returns the live members and the ids that await a sweep. With no live member there is nothing to keep.
local live, retired = review_members()
if #live == 0 then
  redis.call('UNLINK', ENTRIES, MEMBERS)
  return {{}, {}}
end
return {live, retired}
