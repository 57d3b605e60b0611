package dlock

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// obtain returns a ticket that holds name. The talk with the server runs on a
// goroutine of its own, so that the caller can leave whatever the network does,
// and the clean-up can still follow the last request rather than race with it.
func (l *lock) obtain(ctx context.Context, name string, p patience) (*ticket, error) {
	c := l.client
	w := &waiter{client: c, patience: p, ticket: c.newTicket(backend.Ticket{
		Name: name, Mode: l.mode, Permits: l.permits, Owner: c.owner, Since: time.Now(),
	})}
	wanted, leave := context.WithCancel(context.Background())
	defer leave()
	var outcome error
	stopped := make(chan struct{})
	c.tasks.run(func() {
		defer close(stopped)
		outcome = w.run(wanted)
	})

	var err error
	select {
	case <-stopped:
		if err = outcome; err == nil {
			return w.ticket, nil
		}
	case <-ctx.Done():
		err = w.failure.explain(ctx)
	case <-at(p.deadline):
		err = w.failure.explain(ctx)
	case <-c.accepting.Done():
		err = ErrClosed
	}

	leave()
	removed := make(chan backend.Status)
	c.tasks.run(func() {
		defer close(removed)
		<-stopped
		<-w.discard()
	})
	linger(ctx, err, removed)
	return nil, err
}

// A waiter takes one name from a first request to a grant.
type waiter struct {
	client *Client
	patience
	failure lastFailure

	ticket *ticket
	stored bool // the ticket may be on the server
}

func (w *waiter) run(ctx context.Context) error {
	retry := w.client.backoff()
	for ctx.Err() == nil && w.client.accepting.Err() == nil {
		held, err := w.step(ctx)
		switch {
		case held:
			return nil
		case err == nil:
			w.failure.Store(nil)
			retry.Reset()
		case err == ErrBusy: //nolint:errorlint // only step's own verdict counts, not a backend's error
			return err
		case backend.IsPermanent(err):
			return outage.Explain(ctx, err)
		default:
			w.failure.note(err)
			outage.Sleep(ctx, retry.NextBackOff())
		}
	}
	return ErrClosed // or the caller has left, and reads no result
}

// step asks the server once, and waits for a wake-up if there is a rival.
func (w *waiter) step(ctx context.Context) (held bool, err error) {
	c, t := w.client, w.ticket
	try, fresh := w.over(), !w.stored
	w.stored = true

	request, cancel := c.request()
	state, err := c.backend.Enqueue(request, t.Ticket, try)
	cancel()
	switch {
	case err != nil:
		return false, err
	case state.Status == backend.Unknown:
		return false, errNoAnswer
	case state.Status == backend.Gone && try && fresh:
		w.stored = false
		return false, ErrBusy
	case state.Status == backend.Gone || state.Status == backend.Revoked:
		w.startOver()
		return false, nil
	case state.Status == backend.Waiting && try:
		return false, ErrBusy
	case state.Status == backend.Waiting:
		if state, err = w.wait(ctx, state); state.Status != backend.Held {
			return false, err
		}
	}
	if t.grant(state) {
		return true, nil
	}

	// The grant's proof is too old to use. A renewal brings a new one.
	request, cancel = c.request()
	defer cancel()
	states, err := c.backend.Renew(request, []backend.Ticket{t.Ticket})
	if len(states) == 1 && states[0].Status == backend.Held && states[0].Token == state.Token && t.grant(states[0]) {
		return true, nil
	}
	if err == nil {
		err = errLapsed
	}
	return false, err
}

// wait blocks until the backend, the watchdog or the clock gives cause to ask again.
func (w *waiter) wait(ctx context.Context, queued backend.State) (backend.State, error) {
	ctx, wake := context.WithCancel(ctx)
	defer wake()
	if !w.giveUp.IsZero() {
		defer time.AfterFunc(time.Until(w.giveUp), wake).Stop()
	}
	w.failure.Store(nil)
	w.ticket.park(queued, wake)
	state, err := w.client.backend.Wait(ctx, w.ticket.Ticket)
	if err != nil {
		state = backend.State{}
		if ctx.Err() != nil {
			err = nil
		}
	}
	return state, err
}

// startOver changes to a new ID, so that no late message about the old ticket
// can be taken for news of the new one.
func (w *waiter) startOver() {
	w.discard()
	w.ticket, w.stored = w.client.newTicket(w.ticket.Ticket), false
}

func (w *waiter) discard() removal {
	if !w.stored {
		return nothingToRemove()
	}
	w.client.mu.Lock()
	defer w.client.mu.Unlock()
	return w.ticket.remove()
}

// lastFailure lets a caller that leaves say what went wrong until then.
type lastFailure struct{ atomic.Pointer[error] }

func (f *lastFailure) note(err error) { f.Store(&err) }

func (f *lastFailure) explain(ctx context.Context) error {
	if failure := f.Load(); failure != nil {
		return outage.Explain(ctx, *failure)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return outage.Explain(ctx, errNoAnswer)
}
