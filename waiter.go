package dlock

import (
	"cmp"
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// A waiter takes one name from a first request to a grant, on its caller's
// goroutine. It only begins each request and awaits the answer. So the caller can
// leave whatever the network does, and the clean-up can still follow the request.
//
// It needs no mutex, and lives on the caller's stack. Other goroutines see only its
// request and its ticket.
type waiter struct {
	client *Client
	caller context.Context
	waitLimit
	left    error // why the caller must leave, once it must
	failure error // the last, unless a request has succeeded since
	reports reports

	ticket          *ticket
	stored          bool // the ticket may be on the server
	failures        int  // requests that have failed in a row
	futile          int  // quick wake-ups in a row that brought no grant
	retries, pauses *backoff.ExponentialBackOff

	req      *request // nil until it is needed, and while a prompt backend waits
	inFlight bool     // the caller had to leave before the answer came
}

// obtain returns a ticket that holds name.
func (l *lock) obtain(ctx context.Context, name string, limit waitLimit) (*ticket, error) {
	c, since := l.client, time.Now()
	w := waiter{client: c, caller: ctx, waitLimit: limit}
	if w.enter(&c.store.newcomers); w.left == nil { // a crowd waits here, where a call has no ticket yet
		owner := c.owner
		owner.Label = l.label
		w.ticket = c.newTicket(backend.Ticket{Name: name, Mode: l.mode, Permits: l.permits, Owner: owner, Since: since})
	}
	err := w.run()
	if err == nil {
		w.returnRequest()
		return w.ticket, nil
	}
	if r := w.leave(); r != nil {
		c.store.awaitCleanUp(ctx, err, r)
	}
	return nil, err
}

// run asks until the ticket holds, or the caller must leave.
func (w *waiter) run() error {
	s := w.client.store
	for !w.mustLeave() {
		held, err := w.step()
		switch {
		case held:
			return nil
		case w.left != nil:
		case err == nil:
			w.failure = nil
			w.failures, w.retries = 0, nil
			w.enter(&s.returning)
		case err == ErrBusy: //nolint:errorlint // only step's own verdict counts, not a backend's error
			return err
		case backend.IsPermanent(err):
			return outage.Explain(w.caller, err)
		case s.interrupted(w.caller) == nil:
			w.failure = err
			w.failures++
			s.events.retry(w.caller, &w.reports, Event{Names: []string{w.ticket.Name}, Mode: w.ticket.Mode, Start: w.ticket.Since, Err: err})
			w.retries = cmp.Or(w.retries, s.backoff())
			w.sleep(w.retries.NextBackOff())
			w.enter(&s.retrying)
		}
	}
	return w.left
}

// step asks the server once, and waits for a wake-up if there is a rival.
func (w *waiter) step() (held bool, err error) {
	try, fresh := w.over(), !w.stored
	w.stored = true
	w.client.store.beginEnqueue(&w.ticket.Ticket, try, w.ticket.urgency(fresh && !try), w.failures, w.request())
	state, err := w.answer()
	if w.inFlight {
		return false, err
	}
	if err == nil && state.Status == backend.Unknown {
		err = errNoAnswer
	}
	w.req.pass.leave(err == nil)

	switch {
	case err != nil:
		return false, err
	case state.Status == backend.Gone && try && fresh: // for an older ticket, Gone may only mean that it has expired
		w.stored = false
		return false, ErrBusy
	case state.Status == backend.Gone || state.Status == backend.Revoked:
		w.startOver()
		w.sleep(w.pace(0))
		return false, nil
	case state.Status == backend.Waiting && try:
		return false, ErrBusy
	case state.Status == backend.Waiting:
		if state, err = w.wait(state); state.Status != backend.Held {
			return false, err
		}
	}
	return w.accept(state)
}

// wait blocks until the backend, the watchdog or the clock gives cause to ask again,
// or the caller must leave.
func (w *waiter) wait(queued backend.State) (backend.State, error) {
	// The caller's values stay out: a database client would send some to its server.
	ctx, wake := context.WithCancel(context.Background())
	defer wake()
	defer context.AfterFunc(w.caller, wake)()
	if w.building != nil {
		defer context.AfterFunc(w.building, wake)()
	}
	if !w.giveUp.IsZero() {
		defer time.AfterFunc(time.Until(w.giveUp), wake).Stop()
	}
	w.failure = nil
	if w.ticket.park(queued, wake); w.mustLeave() { // Close wakes only those that are parked
		return backend.State{}, w.left
	}

	began := time.Now()
	state, err := w.awaitTurn(ctx)
	if err == nil && state.Status != backend.Held {
		if pause := w.pace(time.Since(began)); pause > 0 {
			outage.Sleep(ctx, pause)
		}
	}
	return state, err
}

// pace returns a pause that keeps a waiter from spinning on a backend that wakes it
// without cause. The first few wake-ups are free: a queue that moves fast has them too.
func (w *waiter) pace(waited time.Duration) time.Duration {
	const quick, free = 25 * time.Millisecond, 8
	if w.futile++; waited >= quick {
		w.futile, w.pauses = 0, nil
	}
	if w.futile <= free {
		return 0
	}
	w.pauses = cmp.Or(w.pauses, w.client.store.backoff())
	return w.pauses.NextBackOff()
}

// accept makes the ticket a hold. A grant with little validity left, as after a
// slow reply, is renewed first, so that it is not lost as soon as it is handed out.
func (w *waiter) accept(grant backend.State) (held bool, err error) {
	c, t := w.client, w.ticket
	if t.grant(grant, (c.ttl-c.grace)/4) {
		return true, nil
	}
	c.store.beginRenew(&t.Ticket, w.failures, w.request())
	renewed, err := w.answer()
	if w.inFlight {
		return false, err
	}
	if renewed.Status != backend.Unknown {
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
	return w.ticket.remove()
}
