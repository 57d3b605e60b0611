package dlock

import (
	"context"
	"time"

	"github.com/dlock/dlock/backend"
)

// This file has the ways in which a waiter blocks. Each ends when the caller must
// leave, and then sets waiter.left.

func (w *waiter) mustLeave() bool {
	switch {
	case w.left != nil:
	case w.caller.Err() != nil:
		w.left = explain(w.caller, w.failure)
	case w.client.store.accepting.Err() != nil:
		w.left = ErrClosed
	case !w.answerBy.IsZero() && !time.Now().Before(w.answerBy):
		w.left = explain(w.caller, w.failure)
	case w.building != nil && w.building.Err() != nil:
		w.left = errStartOver
	}
	return w.left != nil
}

// await reports whether it has received from done.
func await[T any](w *waiter, done <-chan T) bool {
	select {
	case <-done:
		return true
	default:
	}
	var lost <-chan struct{}
	if w.building != nil {
		lost = w.building.Done()
	}
	select {
	case <-done:
		return true
	case <-w.caller.Done():
	case <-w.client.store.accepting.Done():
	case <-at(w.answerBy):
	case <-lost:
	}
	w.mustLeave()
	return false
}

func (w *waiter) sleep(d time.Duration) {
	if d > 0 {
		await(w, time.After(d))
	}
}

func (w *waiter) enter(g *gate) {
	if turn := g.join(&w.request().pass); turn != nil {
		await(w, turn)
	}
}

// A request is a waiter's place at a gate, and then the answer that it awaits. It is
// used again, so nothing may keep it once it has been answered.
type request struct {
	pass pass

	// Answer sets state and err, and then sends on answered. They are read only after that.
	answered chan struct{}
	state    backend.State
	err      error
}

// Answer can come from any goroutine.
func (r *request) Answer(state backend.State, err error) {
	r.state, r.err = state, err
	r.answered <- struct{}{}
}

func (w *waiter) request() *request {
	if w.req == nil {
		w.req = w.client.store.requests.Get().(*request)
	}
	return w.req
}

// returnRequest needs a request that is neither in flight nor at a gate.
func (w *waiter) returnRequest() {
	if w.req != nil {
		w.client.store.requests.Put(w.req)
		w.req = nil
	}
}

// awaitTurn needs a ctx that ends when the caller must leave, because it blocks in
// the backend if that is known to return at once then.
func (w *waiter) awaitTurn(ctx context.Context) (backend.State, error) {
	s := w.client.store
	if !s.prompt {
		s.beginWait(ctx, &w.ticket.Ticket, w.request())
		return w.answer()
	}
	w.returnRequest()
	state, err := s.wait(ctx, &w.ticket.Ticket)
	return state, s.classify(err)
}

// answer follows the beginning of a request. If the caller must leave first, the
// request stays in flight.
func (w *waiter) answer() (backend.State, error) {
	if w.inFlight = !await(w, w.req.answered); w.inFlight {
		return backend.State{}, w.left
	}
	return w.req.state, w.client.store.classify(w.req.err)
}

// leave cleans up after a call that has failed, and returns the removal if there
// is one. A request in flight may be getting a grant right now, and a removal that
// overtook it would leave the lock blocked for a TTL. So that follows the answer.
func (w *waiter) leave() *removal {
	req, t := w.request(), w.ticket
	if !w.inFlight {
		req.pass.leave(false)
		w.returnRequest()
		return w.discard()
	}
	removed := make(chan struct{})
	w.client.store.tasks.run(func() {
		defer close(removed)
		<-req.answered
		req.pass.leave(req.err == nil)
		<-t.remove().done
	})
	return &removal{done: removed}
}
