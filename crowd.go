package dlock

import (
	"time"

	"github.com/dlock/dlock/internal/merge"
)

// In a crowd, a caller that has had its turn often asks again at once. It cannot hold
// before this client's other waiters for the name have left, and each of those will
// make a request to do that. So its own can share that round trip, and spare the
// server one for each hand-over. Grants still follow arrival at the server.

// A handOver is the end of a hold, at which several of the client's waiters stayed behind.
type handOver struct {
	name  string
	ended time.Time
}

// setWakeLocked counts t among the parked, unless wake is nil.
func (t *ticket) setWakeLocked(wake func()) {
	switch parked := t.client.parked; {
	case t.wake == nil && wake != nil:
		parked[t.Name]++
	case t.wake != nil && wake == nil:
		if parked[t.Name]--; parked[t.Name] == 0 {
			delete(parked, t.Name)
			if last := t.client.lastHandOver.Load(); last != nil && last.name == t.Name {
				t.client.lastHandOver.Store(nil) // the lock may soon be free
			}
		}
	}
	t.wake = wake
}

// noteHandOverLocked wants more than one waiter, since the release may grant the first.
func (t *ticket) noteHandOverLocked() {
	if t.client.parked[t.Name] > 1 {
		t.client.lastHandOver.Store(&handOver{t.Name, time.Now()})
	}
}

// urgency is that of a request for t. Only the first can linger, and not that of a try.
func (t *ticket) urgency(joins bool) merge.Urgency {
	if last := t.client.lastHandOver.Load(); joins && t.Mode == Write && last != nil && last.name == t.Name && t.Since.Sub(last.ended) < merge.Linger {
		return merge.Unhurried
	}
	return merge.InTurn
}
