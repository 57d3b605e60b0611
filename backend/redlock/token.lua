-- How a node answers the token that a client proposes. Package vote has the argument.

-- A vote is an operation's last argument: the ticket's place in the queue, its
-- attempt on this node, a token, and whether that is final.
local function read_vote(text)
  local place, attempt, token, final = string.match(text, '^(%d+) (%d+) (%d+) (%l+)$')
  return { place = place, attempt = tonumber(attempt), token = tonumber(token), final = final == 'true' }
end

-- A client proposes one token to all nodes, which saves it a round. A proposal must
-- be near this clock, so that the clock is still a floor after a loss of data.
local NEAR = 250000

-- vote_token records and returns the token of a ticket that holds here. It had
-- another if it has held since an earlier answer, and otherwise 0.
--
-- A final token is the highest that a majority gave. It stands here only if the
-- ticket has held since it got one no higher: else a rival may have been between.
local function vote_token(vote, had)
  local last, token = last_token(micros() + NEAR), vote.token
  local confirms = vote.final and had > 0 and had <= token
  if confirms or token > last and math.abs(token - micros()) <= NEAR then return record_token(token) end
  return next_token()
end

first_token = function(text) return vote_token(read_vote(text), 0) end

