#!lua flags=allow-oom
-- Admits a worker. ARGV: its new id, its record, lease in ms, its former id or '', the directory.
-- Returns nil, or the record of a live member with another model or tokenizer.
local id, record = ARGV[1], ARGV[2]
if not epochs_agree() then
  redis.call('UNLINK', ENTRIES, MEMBERS)
  redis.call('HSET', ENTRIES, 'epoch', id)
  redis.call('HSET', MEMBERS, 'epoch', id)
end
retire(ARGV[4])

-- As `Member.may_run_model_of`.
local function agree(one, other)
  if one.engine ~= other.engine and (one.config_digest or '') ~= '' then
    return one.config_digest == other.config_digest
  end
  return one.model_digest == other.model_digest
end

local joiner = cjson.decode(record)
for _, member in ipairs((review_members())) do
  local other = cjson.decode(member[2])
  if other.address == joiner.address and other.name == joiner.name then
    retire(member[1]) -- The same worker before a restart.
  elseif not agree(joiner, other) or other.tokenizer_digest ~= joiner.tokenizer_digest then
    return member[2]
  end
end

redis.call('HSET', MEMBERS, 'record:' .. id, record, 'sequence:' .. id, 0)
renew_lease(id, ARGV[3])
redis.pcall('HSET', ARGV[5], MEMBERS, joiner.cluster)
return nil
