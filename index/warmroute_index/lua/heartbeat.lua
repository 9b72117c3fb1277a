#!lua flags=allow-oom
-- Renews a lease if the index has every batch of the worker. ARGV: worker id, last batch number, lease in ms.
if last_sequence(ARGV[1]) ~= tonumber(ARGV[2]) then return 0 end
renew_lease(ARGV[1], ARGV[3])
return 1
