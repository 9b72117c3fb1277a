-- Shared by every script. KEYS are the entries hash and the members hash.
--
-- entries: "<key>"          -> the ids of the workers whose full-attention chain has this 8-byte key of a hash unit
--          "p<key>"         -> those with a resume point there, each followed by its 8-byte tag
--          "m<key>"         -> those with a resume point in the stretch of units that starts there
--          Holders stand end to end, sorted by id. Each view of a worker's tiers has an id of its own: see tiers.py.
-- members: "record:<id>"    -> the member record, as JSON
--          "lease:<id>"     -> when the lease ends, in ms by Redis's clock
--          "sequence:<id>"  -> the number of the last batch applied
--          "retired:<id>"   -> present until the id has been swept from the entries
--          "sweeper"        -> who sweeps, and until when
-- Both hashes have the field "epoch". If the two differ, one hash was lost and the other is worthless.
--
-- One more hash, the directory, has the name of each cluster with members, under the key of its members hash. It comes
-- as an argument, and a fault in writing it is passed over, since an ACL may keep a user to one cluster's keys.
local ENTRIES, MEMBERS = KEYS[1], KEYS[2]
local ID_BYTES, KEY_BYTES, TAG_BYTES = 6, 8, 8

-- The length of the tags in entries whose fields start with `prefix`.
local function tag_bytes(prefix)
  return prefix == 'p' and TAG_BYTES or 0
end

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

-- Splits `holders`, of `size` bytes each, around the place of `id`, leaving `id` out. Ids compare as numbers,
-- because Lua compares strings by the server's locale.
local function split_at(holders, id, size)
  local wanted, low, high = struct.unpack('>I6', id), 0, #holders / size
  while low < high do
    local middle = math.floor((low + high) / 2)
    if struct.unpack('>I6', holders, middle * size + 1) < wanted then low = middle + 1 else high = middle end
  end
  local before, after = string.sub(holders, 1, low * size), string.sub(holders, low * size + 1)
  if string.sub(after, 1, ID_BYTES) == id then after = string.sub(after, size + 1) end
  return before, after
end

-- Adds one holder to the entries of `items`, or takes it off them.
local function change_entries(is_store, items, prefix, holder)
  local tag = tag_bytes(prefix)
  local size = KEY_BYTES + tag
  -- A call costs more than a field, so fields go in slices. A slice must fit Lua's stack.
  for first = 1, #items, 1024 * size do
    local count = math.min(1024, (#items - first + 1) / size)
    local fields = {struct.unpack(string.rep('c' .. KEY_BYTES .. string.rep('x', tag), count), items, first)}
    for i = 1, prefix == '' and 0 or count do fields[i] = prefix .. fields[i] end
    local found, changed, emptied, n = redis.call('HMGET', ENTRIES, unpack(fields, 1, count)), {}, {}, 0
    for i = 1, count do
      local value, others = is_store and holder or '', found[i]
      if is_store and tag > 0 then value = holder .. string.sub(items, first + i * size - tag, first + i * size - 1) end
      if others then
        local before, after = split_at(others, holder, ID_BYTES + tag)
        value = before .. value .. after
      end
      if value == '' then
        emptied[#emptied + 1] = fields[i]
      else
        changed[n + 1], changed[n + 2], n = fields[i], value, n + 2
      end
    end
    if #changed > 0 then redis.call('HSET', ENTRIES, unpack(changed)) end
    if #emptied > 0 then redis.call('HDEL', ENTRIES, unpack(emptied)) end
  end
end

-- Applies one batch exactly once. ARGV: worker id, batch number, lease in ms, the keys end to end, each with its
-- tag if it has one, the prefix of their fields, and the ids of the views that hold them, end to end. Returns 0 if an
-- earlier batch is missing, and 1 otherwise.
local function apply_batch(is_store)
  local id, sequence, items, prefix, holders = ARGV[1], tonumber(ARGV[2]), ARGV[4], ARGV[5], ARGV[6]
  local last = last_sequence(id)
  if not last or sequence > last + 1 then return 0 end
  if sequence <= last then return 1 end
  for at = 1, #holders, ID_BYTES do
    change_entries(is_store, items, prefix, string.sub(holders, at, at + ID_BYTES - 1))
  end
  redis.call('HSET', MEMBERS, 'sequence:' .. id, sequence)
  renew_lease(id, ARGV[3])
  return 1
end
