package simulation

import "time"

// The bounds that runs are held to. They come from the contract, and not from
// what the backends are seen to do. docs/simulation.md states them too.

// promptTime is how long a client that can reach a majority gets for a free lock,
// or for removing a ticket: a second for pauses between retries, and round trips
// for a new connection, a script that must be loaded, a release and a grant.
func (s *scenario) promptTime() time.Duration { return time.Second + 10*s.roundTrip }

// burstTime is how long it gets for so many free names at once.
func (s *scenario) burstTime() time.Duration {
	return s.promptTime() + time.Duration(s.burst/50)*s.roundTrip
}

// lapseTime is "about one TTL", on the slowest clock.
func lapseTime(ttl time.Duration) time.Duration { return ttl + ttl/50 + 5*ms }

// noticeTime is how long a client may take to make up for a message that was lost
// without a sign: until the request times out, or the next renewal finds out.
func noticeTime(ttl time.Duration) time.Duration { return max(ttl/3, time.Second) }

// yieldTime is how long a client that cannot reach a majority may keep a minority.
func yieldTime(ttl time.Duration) time.Duration { return max(lapseTime(ttl), time.Second) }

// overtakes is how many later calls may go first where order is only rough.
const overtakes = 10

// returnTime is how long a call may go on after its wait was to end.
const returnTime = 3 * time.Second
