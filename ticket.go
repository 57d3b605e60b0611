package dlock

import (
	"crypto/rand"
	"encoding/hex"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/clock"
)

// A ticket is what this process knows about one entry on the server. Several
// leases can share it, through re-entry.
type ticket struct {
	backend.Ticket // never changes
	client         *Client

	// Client.mu guards the rest.
	until   time.Time // its validity: the server keeps it until then
	renewed time.Time // when the last answered renewal was sent
	parked  time.Time // when its waiter last heard that it must wait
	wake    func()    // makes its waiter ask again

	held       bool
	downgraded bool
	token      int64     // never changes once held, so a lease reads it freely
	limit      time.Time // when MaxHold ends the validity: its time plus the grace period; zero without it
	lost       error
	leases     []*Lease
	one        [1]*Lease // room for the first of leases, to spare an allocation
	cohort     *cohort

	lastPut, answeredPut int64 // the highest Seq that was sent, and that was confirmed
}

func (c *Client) newTicket(like backend.Ticket) *ticket {
	var id [16]byte
	_, _ = rand.Read(id[:]) // never fails
	like.ID = hex.EncodeToString(id[:])
	t := &ticket{Ticket: like, client: c}
	t.leases = t.one[:0]
	return t
}

// park hands a waiting ticket to the watchdog.
func (t *ticket) park(s backend.State, wake func()) {
	t.client.mu.Lock()
	defer t.client.mu.Unlock()
	t.parked = time.Now()
	t.setWakeLocked(wake)
	t.restateLocked(s, t.parked)
}

// grant makes the ticket a hold, if its deadline is more than margin away.
func (t *ticket) grant(s backend.State, margin time.Duration) bool {
	t.client.mu.Lock()
	defer t.client.mu.Unlock()
	now := time.Now()
	t.restateLocked(s, now)
	if clock.Passed(now, t.until.Add(-t.client.grace-margin)) {
		return false
	}
	t.held, t.token = true, s.Token
	t.setWakeLocked(nil)
	return true
}

// restateLocked takes the validity from a reply to the ticket's waiter, even if
// it is shorter than the last. The server may have lost the entry and added it
// anew, and what it promised for the old one says nothing about this one.
func (t *ticket) restateLocked(s backend.State, now time.Time) {
	if !s.Until.IsZero() {
		t.until = s.Until
	}
	t.client.tickets[t] = struct{}{}
	t.client.renewInTimeLocked(t, now)
}

// extendLocked takes the validity from a renewal. Their replies can overtake
// each other, so the longest counts.
func (t *ticket) extendLocked(s backend.State) {
	if s.Until.After(t.until) {
		t.until = s.Until
	}
	t.client.renewInTimeLocked(t, time.Now())
}

func (t *ticket) validUntilLocked() time.Time {
	if !t.limit.IsZero() && t.limit.Before(t.until) {
		return t.limit
	}
	return t.until
}
