-- One call carries the operations of many callers. None may fail another.

local FAILED = 0

local function run(i)
  local k, a = 4 * i - 1, 4 * i
  local q = open(KEYS[k], KEYS[k + 1], KEYS[k + 2], KEYS[k + 3])
  return ops[ARGV[a]](q, ARGV[a + 1], ARGV[a + 2], ARGV[a + 3])
end

for i = #replies + 1, count do
  local ok, reply = pcall(run, i)
  if not ok then
    local message = type(reply) == 'table' and reply.err or reply
    -- The client drops a connection to a former master only on this error.
    if string.find(message, 'READONLY') then return redis.error_reply('READONLY this server is a replica') end
    reply = { FAILED, message }
  end
  replies[i] = reply
end
return replies
