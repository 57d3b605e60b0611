package dlock

import (
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock/internal/clock"
)

// This file enforces the deadline, and is the only place where a hold is lost.
// A loss starts at a ticket and reaches every lease that shares it.
//
// The test is in ticket.checkLocked. The timer that Lease.armLocked sets leads there,
// and so do Err, Unlock, Put and each renewal's reply, in case the timer is late.

func passed(deadline time.Time) bool { return clock.Passed(time.Now(), deadline) }

func (l *Lease) validUntilLocked() time.Time {
	first := slices.MinFunc(l.tickets, func(a, b *ticket) int { return a.validUntilLocked().Compare(b.validUntilLocked()) })
	return first.validUntilLocked()
}

// armLocked sets the lease's timer to the deadline as it stands, unless lookAheadLocked
// will come in time to do that. Renewals do not touch the timer: when it fires,
// expire looks at the validity again.
func (l *Lease) armLocked() {
	c := l.lock.client
	if l.granted.IsZero() || l.ended != nil {
		return
	}
	if deadline := l.validUntilLocked().Add(-c.grace); l.timer != nil {
		l.timer.Reset(time.Until(deadline))
	} else if deadline.Before(c.horizon) {
		l.timer = time.AfterFunc(time.Until(deadline), l.expire)
	}
}

// lookAheadLocked gives a timer to each lease whose deadline is before the horizon, and runs
// again halfway there. Most leases are renewed or unlocked first, and never need one.
// Unlike the watchdog, it waits for no request.
func (c *Client) lookAheadLocked() {
	c.horizon = time.Now().Add(c.ttl / 2)
	c.horizonTimer = time.AfterFunc(c.ttl/4, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.store.accepting.Err() == nil {
			c.lookAheadLocked()
		}
	})
	for t := range c.tickets {
		for _, l := range t.leases {
			if l.timer == nil && l.tickets[0] == t { // once for a Multi
				l.armLocked()
			}
		}
	}
}

func (l *Lease) expire() {
	l.lock.client.mu.Lock()
	defer l.lock.client.mu.Unlock()
	if l.checkLocked() == nil {
		l.armLocked()
	}
}

// checkLocked returns why the lease has ended, or nil. It reads the clocks,
// because after a pause the holder may run before the timer does.
func (l *Lease) checkLocked() error {
	for _, t := range l.tickets {
		if t != nil && l.ended == nil && t.checkLocked() != nil {
			l.loseLocked(t.lost, time.Now()) // does nothing unless t was lost before it was attached
		}
	}
	return l.ended
}

// checkLocked returns why the hold is lost, or nil.
func (t *ticket) checkLocked() error {
	if until := t.validUntilLocked(); t.lost == nil && passed(until.Add(-t.client.grace)) {
		cause := errLapsed
		if until.Equal(t.limit) {
			cause = errHeldTooLong
		}
		t.loseLocked(cause, until)
	}
	return t.lost
}

// loseNowLocked is for a loss that the server reported: errRevoked, where the
// entry still keeps rivals out, or errVanished, where it does not.
func (t *ticket) loseNowLocked(cause error) {
	now := time.Now()
	graceEnd := now.Add(t.client.grace)
	if until := t.validUntilLocked(); until.Before(graceEnd) {
		graceEnd = until
	}
	if t.until = graceEnd; errors.Is(cause, errVanished) && now.Before(graceEnd) {
		t.until = now
	}
	t.loseLocked(cause, graceEnd)
}

// loseTicket is for a test double, which cannot wait for the watchdog.
func (c *Client) loseTicket(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for t := range c.tickets {
		if t.held && t.ID == id {
			t.loseNowLocked(errVanished)
		}
	}
}

// loseLocked ends the hold for good. Its leases may keep the entry until graceEnd.
func (t *ticket) loseLocked(cause error, graceEnd time.Time) {
	if t.lost != nil {
		return
	}
	t.lost = cause
	delete(t.client.tickets, t)
	for _, l := range t.leases {
		l.loseLocked(cause, graceEnd)
	}
}

// loseLocked tells the holder. The tickets stay until Unlock or graceEnd, so
// that clean-up never takes from the time that the holder has to stop, or from
// what ValidUntil has told it.
func (l *Lease) loseLocked(cause error, graceEnd time.Time) {
	if l.ended != nil {
		return
	}
	l.outcome = cause
	l.endLocked(cause)
	if l.granted.IsZero() { // nobody holds it yet: lock.attempt sees the context end, and releases
		return
	}
	l.report(l.mode, time.Now(), cause)
	if l.promised.After(graceEnd) && !errors.Is(cause, errVanished) {
		graceEnd = l.promised
	}
	if l.timer != nil {
		l.timer.Stop()
	}
	l.timer = time.AfterFunc(time.Until(graceEnd), func() {
		l.lock.client.mu.Lock()
		defer l.lock.client.mu.Unlock()
		startAll(l.releaseLocked(nil))
	})
}

// endLocked ends the lease and its context, unless they have ended.
func (l *Lease) endLocked(cause error) {
	if l.ended != nil {
		return
	}
	if l.ended = cause; !l.granted.IsZero() {
		l.lock.client.held--
	}
	if l.cancel != nil {
		l.cancel(cause)
	}
}
