-- RedLock's operations, in place of those of one Redis.
--
-- An entry keeps the attempt that made it. A request of a later attempt gives back
-- what that entry held. One of an earlier attempt, however late, cannot.

-- current returns the ticket, unless the vote gives it back.
local function current(q, id, vote)
  local t = find(q, id)
  if not t or vote.attempt <= tonumber(t.attempt) then return t end
  drop(q, t)
  prune(q)
end

local function join(q, id, rest, vote, try)
  local t = current(q, id, vote)
  if t then
    lease(q, t, now() + ttl)
  else
    t = new_ticket(id, rest)
    t.token = vote.had or t.token
    if fits(q, t) and not head(q) then
      t.token = vote_token(vote, tonumber(t.token))
      hold(q, t, now() + ttl)
      return report(q, t)
    elseif try then
      settle(q)
      return { GONE }
    end
    wait(q, t, vote.place)
    t = find(q, id) -- it may have gone to the front
  end
  if t.state ~= 'waiting' then
    t.token = vote_token(vote, tonumber(t.token))
    save(q, t)
  end
  return report(q, t)
end

function ops.enqueue(q, id, rest, text)
  refuse_if_guarded()
  return join(q, id, rest, read_vote(text), false)
end

function ops.try(q, id, rest, text)
  refuse_if_guarded()
  return join(q, id, rest, read_vote(text), true)
end

-- yield lets the next in line have this node, even if the ticket is older.
function ops.yield(q, id, rest, text)
  current(q, id, read_vote(text))
  settle(q)
  return ops.enqueue(q, id, rest, text)
end

-- withdraw is remove for a ticket that may come back, so a late one must be harmless.
function ops.withdraw(q, id, _, text)
  local t = find(q, id)
  if t and read_vote(text).attempt > tonumber(t.attempt) then ops.remove(q, id) end
  return { GONE }
end

-- restore puts a holder at the front of the queue. A majority has just confirmed
-- it, so the guard has no forgotten rival to protect.
function ops.restore(q, id, rest, text)
  even_if_full(q)
  local vote, t = read_vote(text), find(q, id)
  if t and t.state == 'waiting' then drop(q, t) end
  vote.place, vote.had = '0', digits(vote.token)
  return join(q, id, rest, vote, false)
end

local renew = ops.renew

function ops.renew(q, id, _, text)
  local t = find(q, id)
  if not t or read_vote(text).attempt ~= tonumber(t.attempt) then return { GONE } end
  return renew(q, id)
end

