package dlock

import (
	"cmp"
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// A waiter takes one name from a first request to a grant. It talks to the
// server on a goroutine of its own, so that the caller can leave whatever the
// network does, and the clean-up can still follow the last request.
type waiter struct {
	client *Client
	caller context.Context
	waitLimit
	failure lastFailure

	// The rest belongs to that goroutine while it runs.
	pass     pass
	ticket   *ticket
	stored   bool // the ticket may be on the server
	failures int  // requests that have failed in a row
	futile   int  // quick wake-ups in a row that brought no grant
	pauses   *backoff.ExponentialBackOff
	outcome  error
}

// obtain returns a ticket that holds name.
func (l *lock) obtain(ctx context.Context, name string, limit waitLimit) (*ticket, error) {
	c, s, since := l.client, l.client.store, time.Now()
	w := &waiter{client: c, caller: ctx, waitLimit: limit}

	// A crowd waits here, where a call has no ticket and no second goroutine yet.
	if turn := s.newcomers.join(&w.pass); turn != nil {
		if err := w.await(turn); err != nil {
			w.pass.leave(false)
			return nil, err
		}
	}

	owner := c.owner
	owner.Label = l.label
	w.ticket = c.newTicket(backend.Ticket{Name: name, Mode: l.mode, Permits: l.permits, Owner: owner, Since: since})
	wanted, leave := context.WithCancel(context.Background())
	defer leave()
	stopped := make(chan struct{})
	s.tasks.run(func() {
		defer close(stopped)
		w.outcome = w.run(wanted)
	})
	err := w.await(stopped)
	if err == nil {
		if err = w.outcome; err == nil {
			return w.ticket, nil
		}
	}

	// The goroutine may be getting a grant right now. That ticket is removed too.
	leave()
	removed := make(chan struct{})
	s.tasks.run(func() {
		defer close(removed)
		<-stopped
		if r := w.discard(); r != nil {
			<-r.done
		}
	})
	linger(ctx, err, &removal{done: removed})
	return nil, err
}

// await blocks the caller until done is closed, or returns why it must leave.
func (w *waiter) await(done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-w.caller.Done():
	case <-at(w.deadline):
	case <-w.lost:
		return errStartOver
	case <-w.client.store.accepting.Done():
		return ErrClosed
	}
	return w.failure.explain(w.caller)
}

// run asks until the ticket holds. Its context ends when the caller leaves.
func (w *waiter) run(ctx context.Context) error {
	s := w.client.store
	defer w.pass.leave(false)
	for retry := s.backoff(); s.interrupted(ctx) == nil; {
		held, err := w.step(ctx)
		switch {
		case held:
			return nil
		case err == nil:
			w.failure.clear()
			w.failures = 0
			retry.Reset()
			s.returning.enter(ctx, &w.pass)
		case err == ErrBusy: //nolint:errorlint // only step's own verdict counts, not a backend's error
			return err
		case backend.IsPermanent(err):
			return outage.Explain(ctx, err)
		case s.interrupted(ctx) == nil:
			w.failure.note(err)
			w.failures++
			s.events.retry(w.caller, &w.failure, Event{Names: []string{w.ticket.Name}, Mode: w.ticket.Mode, Start: w.ticket.Since, Err: err})
			outage.Sleep(ctx, retry.NextBackOff())
			s.retrying.enter(ctx, &w.pass)
		}
	}
	return ErrClosed // or the caller has left, and reads no result
}

// step asks the server once, and waits for a wake-up if there is a rival.
func (w *waiter) step(ctx context.Context) (held bool, err error) {
	try, fresh := w.over(), !w.stored
	w.stored = true
	state, err := w.client.store.enqueue(w.ticket.Ticket, try, w.failures)
	w.pass.leave(err == nil)

	switch {
	case err != nil:
		return false, err
	case state.Status == backend.Gone && try && fresh: // for an older ticket, Gone may only mean that it has expired
		w.stored = false
		return false, ErrBusy
	case state.Status == backend.Gone || state.Status == backend.Revoked:
		w.startOver()
		w.pace(ctx, 0)
		return false, nil
	case state.Status == backend.Waiting && try:
		return false, ErrBusy
	case state.Status == backend.Waiting:
		if state, err = w.wait(ctx, state); state.Status != backend.Held {
			return false, err
		}
	}
	return w.accept(state)
}

// wait blocks until the backend, the watchdog or the clock gives cause to ask again.
func (w *waiter) wait(ctx context.Context, queued backend.State) (backend.State, error) {
	ctx, wake := context.WithCancel(ctx)
	defer wake()
	if !w.giveUp.IsZero() {
		defer time.AfterFunc(time.Until(w.giveUp), wake).Stop()
	}
	w.failure.clear()
	w.ticket.park(queued, wake)
	began := time.Now()
	state, err := w.client.store.wait(ctx, w.ticket.Ticket)
	if err == nil && state.Status != backend.Held {
		w.pace(ctx, time.Since(began))
	}
	return state, err
}

// pace keeps a waiter from spinning on a backend that wakes it without cause.
// The first few wake-ups are free, because a queue that moves fast has them too.
func (w *waiter) pace(ctx context.Context, waited time.Duration) {
	const quick, free = 25 * time.Millisecond, 8
	if w.futile++; waited >= quick {
		w.futile, w.pauses = 0, nil
	}
	if w.futile > free {
		w.pauses = cmp.Or(w.pauses, w.client.store.backoff())
		outage.Sleep(ctx, w.pauses.NextBackOff())
	}
}

// accept makes the ticket a hold. A grant with little validity left, as after a
// slow reply, is renewed first, so that it is not lost as soon as it is handed out.
func (w *waiter) accept(grant backend.State) (held bool, err error) {
	c, t := w.client, w.ticket
	if t.grant(grant, (c.ttl-c.grace)/4) {
		return true, nil
	}
	states, err := c.store.renew([]backend.Ticket{t.Ticket}, c.store.requestTime(w.failures))
	if renewed := states[0]; renewed.Status != backend.Unknown {
		if renewed.Status != backend.Held || renewed.Token != grant.Token {
			return false, errStaleGrant
		}
		grant = renewed
	}
	if t.grant(grant, 0) {
		return true, nil
	}
	return false, cmp.Or(err, errStaleGrant)
}

// startOver changes to a new ID, so that no late message about the old ticket
// can be taken for news of the new one.
func (w *waiter) startOver() {
	w.discard()
	w.ticket, w.stored = w.client.newTicket(w.ticket.Ticket), false
}

// discard returns nil if the server has nothing to remove.
func (w *waiter) discard() *removal {
	if !w.stored {
		return nil
	}
	w.client.mu.Lock()
	defer w.client.mu.Unlock()
	return w.ticket.removeLocked()
}
