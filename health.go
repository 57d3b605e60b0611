package dlock

import (
	"context"
	"crypto/rand"
	"errors"
	"time"
)

// Ping returns nil if a lock could be taken now: the servers, or a quorum of them,
// answer and accept writes, and [Require] holds. Otherwise it returns within 2 s
// the error that a TryLock of a free name would. It leaves nothing on the servers,
// and is no [EventWait] or [EventHold].
func (c *Client) Ping(ctx context.Context) error {
	limit := newWaitLimit(time.Now(), 0)
	err := c.await(ctx, limit.answerBy, c.checkRequired)
	if err == nil {
		if err = c.store.ping(ctx, limit.answerBy); errors.Is(err, errors.ErrUnsupported) {
			err = c.trialLock(ctx, limit)
		}
	}
	if err != nil {
		return err
	}
	return c.await(ctx, limit.answerBy, c.checkRequired) // the request may have met a new set-up
}

// trialLock takes a name that nobody else knows, and gives it back.
func (c *Client) trialLock(ctx context.Context, limit waitLimit) error {
	l := c.newLock(Write, "dlock-ping-"+rand.Text())
	t, err := l.obtain(ctx, l.names[0], limit)
	if err != nil {
		return err
	}
	r := t.remove()
	c.store.awaitRemovals(ctx, time.Until(limit.answerBy), []*removal{r})
	_, refusal := r.result()
	return refusal
}

// Stats is what a client is doing at one moment. Later releases may add fields.
type Stats struct {
	// Held counts the leases that are neither unlocked nor lost.
	Held int
	// Waiting counts the calls that are taking a lock, and have not returned.
	Waiting int
	// Unreleased counts the entries that an outage keeps the client from removing.
	// Each blocks its name until the server is back, or until it expires.
	Unreleased int
	// LeastValidity is how long the server is known to keep the hold whose renewal
	// is most overdue, or zero if there is none. While renewals succeed it stays
	// above about two thirds of the TTL. At the grace period, the hold is lost.
	LeastValidity time.Duration
}

// Stats returns the client's present figures. It does no I/O.
func (c *Client) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	var least time.Time
	for t := range c.tickets {
		if len(t.leases) > 0 && t.checkLocked() == nil && (least.IsZero() || t.until.Before(least)) {
			least = t.until
		}
	}
	return Stats{Held: c.held, Waiting: int(c.waiting.Load()), Unreleased: c.unreleased, LeastValidity: max(time.Until(least), 0)}
}
