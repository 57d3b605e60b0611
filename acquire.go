package dlock

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
)

// A waitLimit bounds a call. The zero value waits for ever.
type waitLimit struct {
	giveUp   time.Time       // from then on, a rival means ErrBusy
	answerBy time.Time       // by then, no answer means ErrUnavailable
	building context.Context // that of a lease with several names, which ends if one of them is lost
}

func newWaitLimit(start time.Time, maxWait time.Duration) waitLimit {
	if maxWait == forever {
		return waitLimit{}
	}
	return waitLimit{giveUp: start.Add(maxWait), answerBy: start.Add(max(maxWait, answerTime)).Add(answerTime)}
}

// over reports whether the call now only tries, and no longer waits.
func (w waitLimit) over() bool { return !w.giveUp.IsZero() && !time.Now().Before(w.giveUp) }

// at fires at t, or never if t is zero.
func at(t time.Time) <-chan time.Time {
	if t.IsZero() {
		return nil
	}
	return time.After(time.Until(t))
}

func (l *lock) wait(ctx context.Context) (*Lease, error) { return l.acquire(ctx, l.maxWait) }
func (l *lock) try(ctx context.Context) (*Lease, error)  { return l.acquire(ctx, 0) }

// acquire is where every call that takes a lock begins and ends.
func (l *lock) acquire(ctx context.Context, maxWait time.Duration) (*Lease, error) {
	if l.err != nil {
		return nil, l.err
	}
	start := time.Now()
	limit := newWaitLimit(start, maxWait)
	l.client.waiting.Add(1)
	lease, err := l.attempt(ctx, limit)
	for errors.Is(err, errStartOver) {
		lease, err = l.attempt(ctx, limit)
	}
	l.client.waiting.Add(-1)
	if l.explainBusy && errors.Is(err, ErrBusy) {
		err = l.whoHolds(ctx)
	}

	event := Event{Kind: EventWait, Names: l.names, Mode: l.mode, Start: start, Err: err}
	if err == nil {
		event.Token = lease.Token()
	}
	l.client.store.events.emit(ctx, event)
	return lease, err
}

// errStartOver means that a grant was void before the caller got the lease.
var errStartOver = errors.New("start over")

// attempt returns a lease on all the names, or gives back those that it got.
func (l *lock) attempt(ctx context.Context, limit waitLimit) (*Lease, error) {
	c := l.client
	if err := c.store.interrupted(ctx); err != nil {
		return nil, err
	}
	lease := newLease(ctx, l)
	err := lease.joinOuter()
	if err == nil && slices.Contains(lease.tickets, nil) {
		err = l.takeNames(ctx, lease, limit)
	}
	if err == nil {
		err = c.store.interrupted(ctx) // a finished context loses, even to a free lock
	}
	if err == nil {
		err = lease.begin()
	}
	if err != nil {
		c.mu.Lock()
		removals := startAll(lease.releaseLocked(nil))
		c.mu.Unlock()
		c.store.awaitCleanUp(ctx, err, removals...)
		return nil, err
	}
	return lease, nil
}

// awaitRequired reports an outage, as the requests that it keeps back would have.
func (l *lock) awaitRequired(ctx context.Context, limit waitLimit) error {
	c, start := l.client, time.Now()
	var reported reports
	return c.await(ctx, limit.answerBy, func() error {
		err := c.checkRequired()
		if errors.As(err, new(failedReading)) && !backend.IsPermanent(err) {
			c.store.events.retry(ctx, &reported, Event{Names: l.names, Mode: l.mode, Start: start, Err: err})
		}
		return err
	})
}

// takeNames gets a ticket for each name that the lease lacks, in sorted order.
func (l *lock) takeNames(ctx context.Context, lease *Lease, limit waitLimit) error {
	c := l.client
	if c.checkRequired() != nil {
		if err := l.awaitRequired(ctx, limit); err != nil {
			return err
		}
	}
	if l.mode == Permit {
		if err := c.store.checkSemaphores(); err != nil {
			return err
		}
	}
	if len(l.names) > 1 {
		limit.building = lease.Context()
	}
	for i, name := range l.names {
		if lease.tickets[i] != nil {
			continue
		}
		var t *ticket
		var err error
		if l.cohort > 1 {
			t, err = l.takeTurn(ctx, limit)
		} else {
			t, err = l.obtain(ctx, name, limit)
		}
		if err == nil {
			err = lease.add(i, t)
		}
		if err == nil && len(l.names)-i > 2 {
			err = l.tryAhead(ctx, lease, limit)
		}
		if err != nil {
			return err
		}
	}
	if c.checkRequired() != nil { // the set-up changed during the wait; the next attempt says how
		return errStartOver
	}
	return nil
}
