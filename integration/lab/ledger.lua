-- One read or debit of one copy of the account. It returns the balance, or false
-- if the copy's defence refuses.
local account, defence, verb, token, key, amount = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local mark = redis.call('HGET', account, defence .. ':mark') or '0'

if defence == 'fencing' then
  -- Reads raise the mark too. Else a late write could land between a rival's read and write.
  if tonumber(token) < tonumber(mark) then return false end
  redis.call('HSET', account, defence .. ':mark', token)
elseif defence == 'check-and-set' then
  if verb == 'debit' and token ~= mark then return false end
  redis.call('HSET', account, defence .. ':mark', token)
elseif verb == 'debit' and key ~= '' then
  if redis.call('HSETNX', account, defence .. ':' .. key, 1) == 0 then return false end
end

return redis.call('HINCRBY', account, defence, verb == 'debit' and -amount or 0)
