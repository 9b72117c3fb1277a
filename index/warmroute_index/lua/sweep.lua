#!lua flags=allow-oom
-- Takes retired ids off one stretch of the entries. ARGV: sweeper, claim in ms, cursor, stretch, then the ids.
-- Returns the next cursor, '0' at the end, or nil if this sweep must stop.
local sweeper, now = ARGV[1], now_ms()
local owner, claim_end = string.match(redis.call('HGET', MEMBERS, 'sweeper') or '', '^(%x+) (%d+)$')
if owner and owner ~= sweeper and tonumber(claim_end) > now then return nil end

local retired, their_views = {}, {}
for i = 5, #ARGV do
  -- Another sweep has finished first, or Redis went back to a time when the id was alive.
  if redis.call('HEXISTS', MEMBERS, 'retired:' .. ARGV[i]) == 0 then return nil end
  retired[ARGV[i]] = true
  for view = 0, 3 do
    their_views[string.char((string.byte(ARGV[i]) + 64 * view) % 256) .. string.sub(ARGV[i], 2)] = true
  end
end

local cursor, entries = unpack(redis.call('HSCAN', ENTRIES, ARGV[3], 'COUNT', ARGV[4]))
for i = 1, #entries, 2 do
  local key, holders, kept = entries[i], entries[i + 1], {}
  if key ~= 'epoch' then
    local size = ID_BYTES + tag_bytes(string.sub(key, 1, #key - KEY_BYTES))
    for at = 1, #holders, size do
      local holder = string.sub(holders, at, at + size - 1)
      if not their_views[string.sub(holder, 1, ID_BYTES)] then kept[#kept + 1] = holder end
    end
    if #kept == 0 then
      redis.call('HDEL', ENTRIES, key)
    elseif #kept * size < #holders then
      redis.call('HSET', ENTRIES, key, table.concat(kept))
    end
  end
end

if cursor == '0' then
  for id in pairs(retired) do redis.call('HDEL', MEMBERS, 'retired:' .. id) end
  redis.call('HDEL', MEMBERS, 'sweeper')
else
  redis.call('HSET', MEMBERS, 'sweeper', string.format('%s %.0f', sweeper, now + ARGV[2]))
end
return cursor
