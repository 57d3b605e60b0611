package dlock

import (
	"time"

	"github.com/dlock/dlock/backend"
)

// This file has the ways in which a waiter blocks. Each ends when the caller must
// leave, and then sets waiter.left.

func (w *waiter) mustLeave() bool {
	switch {
	case w.left != nil:
	case w.caller.Err() != nil:
		w.left = w.failure.explain(w.caller)
	case w.client.store.accepting.Err() != nil:
		w.left = ErrClosed
	case !w.deadline.IsZero() && !time.Now().Before(w.deadline):
		w.left = w.failure.explain(w.caller)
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
	case <-at(w.deadline):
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
	if turn := g.join(&w.pass); turn != nil {
		await(w, turn)
	}
}

// Answer ends the request in flight. It can come from any goroutine.
func (w *waiter) Answer(state backend.State, err error) {
	w.state, w.err = state, err
	w.answered <- struct{}{}
}

// answer follows the beginning of a request. If the caller must leave first, the
// request stays in flight.
func (w *waiter) answer() (backend.State, error) {
	if w.inFlight = !await(w, w.answered); w.inFlight {
		return backend.State{}, w.left
	}
	return w.state, w.client.store.classify(w.err)
}

// leave cleans up after a call that has failed, and returns the removal if there
// is one. A request in flight may be getting a grant right now, and a removal that
// overtook it would leave the lock blocked for a TTL. So that follows the answer.
func (w *waiter) leave() *removal {
	if !w.inFlight {
		w.pass.leave(false)
		return w.discard()
	}
	removed := make(chan struct{})
	w.client.store.tasks.run(func() {
		defer close(removed)
		<-w.answered
		w.pass.leave(w.err == nil)
		<-w.discard().done
	})
	return &removal{done: removed}
}
