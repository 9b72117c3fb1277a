#!lua flags=allow-oom
-- Routers tell each other what they have spent. KEYS[1] is a board: a hash of notices by router, each behind its time.
-- Posts ARGV[2] as the notice of router ARGV[1], or takes that down if it is empty. Notices of ARGV[3] ms or older go.
-- Returns the age in ms and the text of every other one.
local now = now_ms()
if ARGV[2] == '' then
  redis.call('HDEL', KEYS[1], ARGV[1])
else
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%015d', now) .. ARGV[2])
end
local board, others = redis.call('HGETALL', KEYS[1]), {}
for at = 1, #board, 2 do
  local age = now - tonumber(string.sub(board[at + 1], 1, 15))
  if age >= tonumber(ARGV[3]) then
    redis.call('HDEL', KEYS[1], board[at])
  elseif board[at] ~= ARGV[1] then
    others[#others + 1] = {age, string.sub(board[at + 1], 16)}
  end
end
return others
