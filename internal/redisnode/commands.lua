-- A script of its own. It tries each command that the main script runs, on a key
-- that never exists, and answers with each name that failed and its error.

local key = KEYS[1]
local commands = {
  { 'TIME' }, { 'EXISTS', key }, { 'DEL', key }, { 'PTTL', key }, { 'PEXPIRE', key, '1' },
  { 'GET', key }, { 'GETRANGE', key, '0', '0' }, { 'SET', key, '', 'XX', 'KEEPTTL' },
  { 'ZADD', key, 'XX', '0', '' }, { 'ZREM', key, '' }, { 'ZCARD', key }, { 'ZRANK', key, '' }, { 'ZSCORE', key, '' },
  { 'ZRANGE', key, '0', '0' }, { 'ZRANGEBYSCORE', key, '0', '0' },
  { 'HGET', key, '' }, { 'HDEL', key, '' },
  { 'HSET', key, '', '', '' }, -- a field without a value fails only after the rights are checked
}
if ARGV[1] ~= '0' then commands[#commands + 1] = { 'INFO', 'server' } end -- for restart_guard

local failures = {}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then
    failures[#failures + 1] = command[1]
    failures[#failures + 1] = reply.err
  end
end
return failures
