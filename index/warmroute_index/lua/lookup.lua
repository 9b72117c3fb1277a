#!lua flags=no-writes
-- Finds how far each worker holds each prompt, and where it could resume. ARGV has three values per prompt: its
-- keys end to end, how many of them to search for resume points, and 1 if the prompt ends with the last of those.
local STRETCH_UNITS, ANY_STRETCH = 64, string.rep('\0', KEY_BYTES)

local function key_at(chain, depth)
  return string.sub(chain, (depth - 1) * KEY_BYTES + 1, depth * KEY_BYTES)
end

-- A worker is named only on unbroken chains, so holders never grow along a chain. Equal holders at two depths
-- then mean equal holders between them, and bisection finds each change. Returns
-- depth, holders, depth, holders, ... for each depth after which the holders change, shallowest first.
local function match(chain)
  local found = {}

  local function holders_at(depth)
    return redis.call('HGET', ENTRIES, key_at(chain, depth)) or ''
  end

  local function report(depth, holders)
    found[#found + 1] = depth
    found[#found + 1] = holders
  end

  local function bisect(low, low_holders, high, high_holders)
    if low_holders == high_holders or low_holders == '' then return end
    if high == low + 1 then return report(low, low_holders) end
    local middle = math.floor((low + high) / 2)
    local middle_holders = holders_at(middle)
    bisect(low, low_holders, middle, middle_holders)
    bisect(middle, middle_holders, high, high_holders)
  end

  local blocks = #chain / KEY_BYTES
  local first = blocks > 0 and holders_at(1) or ''
  if first ~= '' then
    local last = holders_at(blocks)
    bisect(1, first, blocks, last)
    if last ~= '' then report(blocks, last) end
  end
  return found
end

-- Walks the stretches backwards, and reads one only if its marker names a worker that has no hit yet.
-- Returns hit, id, hit, id, ... from each worker's deepest point, in units.
local function resume(chain, units, ends_prompt)
  local hits, has_hit = {}, {}

  local function names_someone_new(holders)
    for at = 1, #holders, ID_BYTES do
      if not has_hit[string.sub(holders, at, at + ID_BYTES - 1)] then return true end
    end
  end

  local function read_points(depth, holders)
    local is_end = ends_prompt and depth == units
    for at = 1, #holders, ID_BYTES + TAG_BYTES do
      local id, back_going_on, back_ending = struct.unpack('>c6I4I4', holders, at)
      if not has_hit[id] and not (is_end and back_ending == 0) then
        has_hit[id] = true
        hits[#hits + 1] = depth - (is_end and back_ending or back_going_on)
        hits[#hits + 1] = id
      end
    end
  end

  local anywhere = redis.call('HGET', ENTRIES, 'm' .. ANY_STRETCH) or ''
  for first = units - (units - 1) % STRETCH_UNITS, 1, -STRETCH_UNITS do
    if names_someone_new((redis.call('HGET', ENTRIES, 'm' .. key_at(chain, first)) or '') .. anywhere) then
      local fields = {}
      for depth = first, math.min(first + STRETCH_UNITS - 1, units) do
        fields[#fields + 1] = 'p' .. key_at(chain, depth)
      end
      local points = redis.call('HMGET', ENTRIES, unpack(fields))
      for i = #fields, 1, -1 do read_points(first + i - 1, points[i] or '') end
    end
  end
  return hits
end

local answers = {}
for i = 1, #ARGV, 3 do
  local units = tonumber(ARGV[i + 1])
  answers[#answers + 1] = {match(ARGV[i]), units > 0 and resume(ARGV[i], units, ARGV[i + 2] == '1') or {}}
end
return answers
