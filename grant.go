package dlock

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// This file builds a lease: joinOuter and add give it tickets, and begin hands
// it to the caller.

func newLease(ctx context.Context, of *lock) *Lease {
	l := &Lease{lock: of, values: ctx, mode: of.mode}
	l.tickets = slices.Grow(l.one[:0], len(of.names))[:len(of.names)]
	l.outer, _ = ctx.Value(leaseKey{}).(*Lease)
	of.client.holds.add(1)
	return l
}

// leaseKey finds the lease that a context comes from.
type leaseKey struct{}

// WithoutLease returns a context for work that outlives a hold. It has the values
// of ctx, but like [context.WithoutCancel] it does not end with it. Nor does it come
// from any lease: a call that takes a lock with it waits its turn, where it would
// have joined the hold or failed with [ErrDeadlock].
func WithoutLease(ctx context.Context) context.Context {
	return context.WithValue(context.WithoutCancel(ctx), leaseKey{}, (*Lease)(nil))
}

// joinOuter shares the holds that the caller's context already has.
func (l *Lease) joinOuter() error {
	if l.outer == nil {
		return nil
	}
	c := l.lock.client
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, name := range l.lock.names {
		outer := l.outer
		for outer != nil && (outer.lock.client != c || !slices.Contains(outer.lock.names, name) || outer.checkLocked() != nil) {
			outer = outer.outer
		}
		if outer == nil {
			continue
		}
		fits := outer.mode == l.mode && outer.lock.permits == l.lock.permits || outer.mode == Write && l.mode == Read
		if !fits {
			return fmt.Errorf("%w: a %s hold of %q cannot join a %s hold", ErrDeadlock, l.mode, name, outer.mode)
		}
		if !l.lock.reentrant {
			return fmt.Errorf("%w: use Reentrant to join the hold of %q, or WithoutLease to wait for it", ErrDeadlock, name)
		}
		l.attachLocked(i, outer.tickets[slices.Index(outer.lock.names, name)])
	}
	return nil
}

// add gives the lease a ticket that was just granted. It keeps the ticket even
// with an error, so that the lease's release removes it.
func (l *Lease) add(i int, t *ticket) error {
	l.lock.client.mu.Lock()
	defer l.lock.client.mu.Unlock()
	l.attachLocked(i, t)
	if l.checkLocked() != nil {
		return errStartOver
	}
	return nil
}

func (l *Lease) attachLocked(i int, t *ticket) {
	l.tickets[i] = t
	t.leases = append(t.leases, l)
}

// begin starts the hold, if the lease is still good.
func (l *Lease) begin() error {
	c := l.lock.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.store.accepting.Err() != nil { // Close may have missed its tickets
		return ErrClosed
	}
	if l.checkLocked() != nil {
		return errStartOver
	}
	l.granted = time.Now()
	c.held++
	l.armLocked()
	if l.lock.maxHold > 0 {
		limit := l.granted.Add(l.lock.maxHold).Add(c.grace)
		for _, t := range l.tickets {
			if t.limit.IsZero() || limit.Before(t.limit) {
				t.limit = limit
			}
			for _, sharer := range t.leases {
				sharer.armLocked()
			}
		}
	}
	return nil
}
