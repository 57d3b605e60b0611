-- What the scripts for records start with. They run only commands that locking
-- needs too. Each answers with a list of strings.

local call = redis.call
local lock_key, record_key, version_key, probe_key = unpack(KEYS)

-- The number of a hold's last Put is a field at the end of its ticket. So it lasts
-- exactly as long as a Put of that hold can be accepted, whatever the record does.
local PUT_FIELD = ',"put":(%d+)}$'

-- writer returns the ticket of that ID, if it holds for writing.
local function writer(id)
  local value = redis.pcall('GET', lock_key)
  if type(value) == 'table' and not string.find(value.err, 'WRONGTYPE') then error(value) end
  if type(value) ~= 'string' then return end
  local holder, token = string.match(value, '^dlock1 (%x+) %l+ (%d+) %d+ write ')
  if holder ~= id then return end
  return { value = value, token = token, last_put = tonumber(string.match(value, PUT_FIELD)) or 0 }
end

local function note_put(t, seq)
  local before = string.find(t.value, PUT_FIELD) or #t.value
  call('SET', lock_key, string.sub(t.value, 1, before - 1) .. ',"put":' .. seq .. '}', 'KEEPTTL')
end

-- A write that changes nothing. A replica refuses it, and a full server checks no
-- write that follows it.
local function empty_write() call('DEL', probe_key) end

