-- The two common cases: a writer takes a name that nobody else wants, and gives
-- it back. They do what ops.lua would, and spare the server setting up the rest
-- of the script, which costs more than the work itself.

local WAITING, HELD, BROKEN, GONE = 1, 2, 3, 4
local count, replies = (#KEYS - 2) / 4, {}

local function quick(i)
  local key, leases, verb, id = KEYS[4 * i - 1], KEYS[4 * i + 1], ARGV[4 * i], ARGV[4 * i + 1]
  if verb == 'remove' then
    if call('GETRANGE', key, '0', '44') ~= 'dlock1 ' .. id .. ' held ' or call('EXISTS', leases) == 1 then return end
    call('DEL', key)
    changed(key)
    return { HELD }
  elseif verb == 'enqueue' or verb == 'try' then
    local record = ARGV[4 * i + 2]
    local rest = string.match(record, '^dlock1 %x+ waiting 0() %d+ write ')
    if not rest or call('EXISTS', key, leases) > 0 or guarded() then return end
    local token = first_token(ARGV[4 * i + 3])
    call('SET', key, 'dlock1 ' .. id .. ' held ' .. token .. string.sub(record, rest), 'PX', ARGV[1])
    changed(key)
    return { HELD, tonumber(token) }
  end
end

for i = 1, count do
  local ok, reply = pcall(quick, i)
  if not (ok and reply) then break end
  replies[i] = reply
end
if #replies == count then return replies end
