-- Runs a command on an account, unless the account has seen a higher token.
local account, token = KEYS[1], ARGV[1]
if tonumber(token) < tonumber(redis.call('HGET', account, 'token') or 0) then
  return redis.error_reply('STALE a later holder has used this account')
end
redis.call('HSET', account, 'token', token)
return redis.call(ARGV[2], account, unpack(ARGV, 3))
