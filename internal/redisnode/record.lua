-- Records on one Redis, and its health check. ARGV has min_replicas, a verb, and
-- the verb's arguments.

-- A write that replicas must acknowledge, and that leaves nothing.
local function passing_write()
  call('SET', probe_key, '')
  empty_write()
end

local verbs = {}

function verbs.get() return { call('GET', record_key) or nil } end

function verbs.put(id, token, seq, keep, value)
  local t = writer(id)
  if not t or t.token ~= token then return { 'gone' } end
  if tonumber(seq) > t.last_put then
    if keep == '0' then call('DEL', record_key) else call('SET', record_key, token .. ' ' .. value, 'PX', keep) end
    note_put(t, seq)
  end
  return { 'held' }
end

function verbs.ping()
  passing_write()
  return {}
end

local reply = verbs[ARGV[2]](unpack(ARGV, 3))

-- Only the master may answer. One that has been deposed may not know it, but its
-- replicas acknowledge nothing new. Without a write, WAIT would count old ones.
empty_write()
if ARGV[1] ~= '0' then passing_write() end
return reply
