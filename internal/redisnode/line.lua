-- The next most common cases: writers in line behind a writer. As in quick.lua,
-- each function does what ops.lua would, or returns nothing and leaves it to that.

local WAITING, HELD, BROKEN, GONE = 1, 2, 3, 4

-- A user without pub/sub rights must still be able to unlock.
local function notify(client, id, news) redis.pcall('PUBLISH', channel .. client, id .. ' ' .. news) end

-- Keys expire by a duration, never by a time. The server's clock moves on during
-- a script, and a time that it had just passed would delete a key that others share.
local function until_then(expiry) return digits(expiry - now()) end

-- holder_left is when the first in line should look at the plain key, in ms.
local FOREIGN_POLL = 100
local function holder_left(key)
  local left = call('PTTL', key)
  return left < 0 and FOREIGN_POLL or left
end

local function hand_over(key, waiters, leases, tickets, id, client)
  if call('GETRANGE', key, '0', '44') ~= 'dlock1 ' .. id .. ' held ' then return end
  local heir = call('ZRANGE', waiters, '0', '0')[1]
  local entry = heir and call('HGET', tickets, heir) or ''
  local token, owner = string.match(entry, '^dlock1 %x+ waiting (%d+) %d+ write (%x+) ')
  local expiry = token and tonumber(call('ZSCORE', leases, heir))
  if not expiry or expiry <= now() or guarded() then return end

  call('ZREM', waiters, heir)
  call('ZREM', leases, heir)
  call('HDEL', tickets, heir)
  call('SET', key, 'dlock1 ' .. heir .. ' held' .. string.sub(entry, 48), 'PX', until_then(expiry))
  changed(key)
  if owner == client then return { HELD, tonumber(token), heir } end
  notify(owner, heir, token)
  return 0
end

local function line_up(key, waiters, leases, tickets, id, rest, extra)
  if string.sub(rest, 1, 9) ~= ' 0 write ' or guarded() then return end
  local holder, state = string.match(call('GETRANGE', key, '0', '99'), '^dlock1 (%x+) (%l+ %d+ %d+) write ')
  if holder == id and state == 'held 0 0' then -- its turn has come, and it has yet to get a token
    local text, token = first_token(extra)
    call('SET', key, 'dlock1 ' .. id .. ' held ' .. text .. rest, 'PX', ARGV[1])
    changed(key)
    return token
  end
  if not holder or holder == id then return end
  local expiry = now() + ttl
  local earliest = tonumber(call('ZRANGE', leases, '0', '0', 'WITHSCORES')[2])
  local lapse = math.min(earliest or expiry, expiry)
  if lapse <= now() then return end

  local place, token = first_place(extra)
  if call('ZADD', waiters, 'NX', place, id) == 0 then return end
  call('HSET', tickets, id, 'dlock1 ' .. id .. ' waiting ' .. token .. rest)
  call('ZADD', leases, digits(expiry), id)
  -- The other two keys live at least as long as this one. All get a little more than
  -- they need, so that the next to come need not extend them.
  local left = call('PTTL', waiters)
  if left < ttl or not earliest then
    local life = math.max(left, ttl + math.floor(math.min(ttl / 200, 50)))
    local text = digits(life)
    call('PEXPIRE', waiters, text)
    if call('PTTL', leases) < life then
      call('PEXPIRE', leases, text)
      call('PEXPIRE', tickets, text)
    end
  end
  local rank, recheck = call('ZRANK', waiters, id), lapse - now()
  if rank == 0 then recheck = math.min(recheck, holder_left(key)) end
  return { WAITING, tonumber(token), recheck + 1, rank }
end

for i = #replies + 1, count do
  local k, a = 4 * i - 1, 4 * i
  local short_cut = ARGV[a] == 'remove' and hand_over or ARGV[a] == 'enqueue' and line_up
  if not short_cut then break end
  local ok, reply = pcall(short_cut, KEYS[k], KEYS[k + 1], KEYS[k + 2], KEYS[k + 3], ARGV[a + 1], ARGV[a + 2], ARGV[a + 3])
  if not (ok and reply) then break end
  replies[i] = reply
end
if #replies == count then return replies end

