-- Shared by every script. KEYS are the entries hash and the members hash.
--
-- entries: 8-byte block key -> the ids of its holders, sorted and end to end
-- members: "record:<id>"    -> the member record, as JSON
--          "lease:<id>"     -> when the lease ends, in ms by Redis's clock
--          "sequence:<id>"  -> the number of the last batch applied
--          "retired:<id>"   -> present until the id has been swept from the entries
--          "sweeper"        -> who sweeps, and until when
-- Both hashes have the field "epoch". If the two differ, one hash was lost and the other is worthless.
local ENTRIES, MEMBERS = KEYS[1], KEYS[2]
local ID_BYTES, KEY_BYTES = 6, 8

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function epochs_agree()
  local epoch = redis.call('HGET', MEMBERS, 'epoch')
  return epoch and epoch == redis.call('HGET', ENTRIES, 'epoch')
end

-- The number of the worker's last batch, or nil if the index has lost or retired the id.
local function last_sequence(id)
  return epochs_agree() and tonumber(redis.call('HGET', MEMBERS, 'sequence:' .. id)) or nil
end

local function renew_lease(id, lease_ms)
  redis.call('HSET', MEMBERS, 'lease:' .. id, now_ms() + lease_ms)
end

local function retire(id)
  if redis.call('HDEL', MEMBERS, 'record:' .. id, 'lease:' .. id, 'sequence:' .. id) > 0 then
    redis.call('HSET', MEMBERS, 'retired:' .. id, 1)
  end
end

-- Retires expired leases. Returns the live members as {id, record} pairs, and the ids that await a sweep.
local function review_members()
  local live, retired, now = {}, {}, now_ms()
  local fields = redis.call('HGETALL', MEMBERS)
  for i = 1, #fields, 2 do
    local kind, id = string.match(fields[i], '^(%l+):(.*)$')
    if kind == 'lease' and tonumber(fields[i + 1]) > now then
      live[#live + 1] = {id, redis.call('HGET', MEMBERS, 'record:' .. id)}
    elseif kind == 'lease' or kind == 'retired' then
      retire(id)
      retired[#retired + 1] = id
    end
  end
  return live, retired
end

-- Splits `holders` around the place of `id`, leaving `id` out. Ids compare as numbers, because Lua compares
-- strings by the server's locale.
local function split_at(holders, id)
  local wanted, low, high = struct.unpack('>I6', id), 0, #holders / ID_BYTES
  while low < high do
    local middle = math.floor((low + high) / 2)
    if struct.unpack('>I6', holders, middle * ID_BYTES + 1) < wanted then low = middle + 1 else high = middle end
  end
  local before, after = string.sub(holders, 1, low * ID_BYTES), string.sub(holders, low * ID_BYTES + 1)
  if string.sub(after, 1, ID_BYTES) == id then after = string.sub(after, ID_BYTES + 1) end
  return before, after
end

local function set_holders(key, holders)
  if holders == '' then redis.call('HDEL', ENTRIES, key) else redis.call('HSET', ENTRIES, key, holders) end
end

-- Applies one batch exactly once. ARGV: worker id, batch number, lease in ms, block keys end to end.
-- Returns 0 if an earlier batch is missing, and 1 otherwise.
local function apply_batch(is_store)
  local id, sequence, keys = ARGV[1], tonumber(ARGV[2]), ARGV[4]
  local last = last_sequence(id)
  if not last or sequence > last + 1 then return 0 end
  if sequence <= last then return 1 end
  for at = 1, #keys, KEY_BYTES do
    local key = string.sub(keys, at, at + KEY_BYTES - 1)
    local before, after = split_at(redis.call('HGET', ENTRIES, key) or '', id)
    set_holders(key, before .. (is_store and id or '') .. after)
  end
  redis.call('HSET', MEMBERS, 'sequence:' .. id, sequence)
  renew_lease(id, ARGV[3])
  return 1
end
