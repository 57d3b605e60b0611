-- Deletes the key only if it still names this owner. Nothing can run in between.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  return redis.call('DEL', KEYS[1])
end
return 0
