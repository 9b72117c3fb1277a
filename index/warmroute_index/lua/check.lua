#!lua flags=allow-oom,no-cluster
-- Returns those of the commands that any script needs which this user may not run. Redis refuses the script itself on
-- a replica, in cluster mode, and if the user may not touch the keys.
local needed = {
  {'EVAL', '', '0'},
  {'EVALSHA', '', '0'},
  {'HDEL', ENTRIES, ''},
  {'HEXISTS', ENTRIES, ''},
  {'HGET', ENTRIES, ''},
  {'HGETALL', ENTRIES},
  {'HMGET', ENTRIES, ''},
  {'HSCAN', ENTRIES, '0'},
  {'HSET', ENTRIES, '', ''},
  {'TIME'},
  {'UNLINK', ENTRIES},
}
local denied = {}
for _, command in ipairs(needed) do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = '+' .. string.lower(command[1]) end
end
return denied
