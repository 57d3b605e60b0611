-- KEYS[1] is the token counter. Each step has one more key, a verb and an argument.

local call, replies, token = redis.call, {}, nil

for i = 1, #KEYS - 1 do
  local key, verb, arg = KEYS[i + 1], ARGV[2 * i - 1], ARGV[2 * i]
  replies[i] = 0
  if verb == 'take' then
    token = (token or call('INCRBY', KEYS[1], #KEYS) - #KEYS) + 1
    if call('SET', key, arg, 'NX', 'PX', '30000') then replies[i] = token end
  elseif verb == 'free' then
    if call('GET', key) == arg then replies[i] = call('DEL', key) end
  elseif verb == 'join' then
    local ticket, client = string.match(arg, '(%d+) (.*)')
    if (call('HGET', key, 'turn') or '1') == ticket then replies[i] = 1 else call('HSET', key, ticket, client) end
  elseif verb == 'confirm' then
    call('HSET', key, 'token', arg)
  elseif tonumber(call('HGET', key, 'turn') or 1) <= tonumber(arg) then -- a leave, unless a later one has overtaken it
    local heir = tostring(arg + 1)
    local client = call('HGET', key, heir)
    call('HSET', key, 'turn', heir)
    if client then
      call('HDEL', key, heir)
      call('PUBLISH', client, heir)
    end
  end
end
return replies
