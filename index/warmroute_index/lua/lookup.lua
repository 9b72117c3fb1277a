#!lua flags=no-writes
-- Finds how far each worker holds each chain. Every ARGV is one chain: block keys end to end.
--
-- A worker is named only on unbroken chains, so holders never grow along a chain. Equal holders at two depths
-- then mean equal holders between them, and bisection finds each change. The reply has a list per chain:
-- depth, holders, depth, holders, ... for each depth after which the holders change, shallowest first.
local function match(chain)
  local found = {}

  local function holders_at(depth)
    return redis.call('HGET', ENTRIES, string.sub(chain, (depth - 1) * KEY_BYTES + 1, depth * KEY_BYTES)) or ''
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

local matches = {}
for i, chain in ipairs(ARGV) do matches[i] = match(chain) end
return matches
