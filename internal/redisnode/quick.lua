-- The two common cases: a writer takes a name that nobody else wants, and gives
-- it back. They do what ops.lua would, and spare the server setting up the rest
-- of the script, which costs more than the work itself. A reply here is a bare
-- number: the ticket holds with that token or, for a removal, has held until now.

local replies, freed = {}, {}

-- free deletes the keys of the last few removals. If it cannot, they lose their replies.
local function free()
  local ok = pcall(call, 'DEL', unpack(freed))
  for i = 1, #freed do
    if not ok then
      replies[#replies] = nil
    elseif watched ~= false then
      changed(freed[i])
    end
  end
  freed = {}
  return ok
end

-- quick stops at the first operation that it cannot do, so that those on one name
-- keep their order. Removals in a row share one command.
local function quick()
  local keys, args, sub = KEYS, ARGV, string.sub
  local leases = {}
  for i = 1, count do leases[i] = keys[4 * i + 1] end
  if count == 1 and args[4] ~= 'remove' then leases[2] = keys[3] end -- so that a busy try writes nothing
  local queues = call('EXISTS', unpack(leases))
  if queues >= count then return end

  for i = 1, count do
    local key, verb, id = keys[4 * i - 1], args[4 * i], args[4 * i + 1]
    if queues > 0 and call('EXISTS', leases[i]) == 1 then return end
    if verb == 'remove' then
      if call('GETRANGE', key, '0', '44') ~= 'dlock1 ' .. id .. ' held ' then return end
      freed[#freed + 1], replies[i] = key, 0
    elseif verb == 'enqueue' or verb == 'try' then
      local rest = args[4 * i + 2]
      if sub(rest, 1, 9) ~= ' 0 write ' or guard > 0 and guarded() then return end
      if freed[1] and not free() then return end
      local text, token = first_token(args[4 * i + 3])
      if not call('SET', key, 'dlock1 ' .. id .. ' held ' .. text .. rest, 'NX', 'PX', args[1]) then return take_back() end
      replies[i] = token
      if watched ~= false then changed(key) end
    else
      return
    end
  end
end

pcall(quick) -- the operation that failed will fail again, and be reported
if freed[1] then free() end
if #replies == count then return replies end

