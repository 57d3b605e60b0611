package conformance

import (
	"context"
	"slices"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

func unlockCases() []testCase {
	return slices.Concat(
		testCase{name: "LateUnlock", run: lateUnlock, lapses: true}.on(writer, reader),
		testCase{name: "ReleaseInOutage", run: releaseInOutage}.on(writer, reader),
		testCase{name: "ReleaseReplyLost", run: releaseReplyLost}.on(writer, reader),
		testCase{name: "SecondUnlock", run: secondUnlock}.on(writer, reader),
		testCase{name: "RemoveOfAStranger", run: removeOfAStranger}.on(writer, reader),
	)
}

// The next hold is the same client's, so an owner check by client would pass it.
func secondUnlock(e *env) {
	a, b := e.client(), e.client()
	first := e.lock(a.subject())
	e.unlock(first)
	e.is(context.Cause(first.Context()), context.Canceled, "the cause of an unlocked lease's context")
	if first.Err() == nil {
		e.fatalf("Lease.Err is nil after Unlock")
	}
	second := e.lock(a.subject())
	_ = e.release(first)
	e.busy(b.rival())
	e.unlock(second)
}

func removeOfAStranger(e *env) {
	a := e.client()
	lease := e.lock(a.subject())
	p := e.bare()
	p.remove(newTicket(backend.Write))
	p.remove(newTicket(backend.Read))
	e.busy(a.rival())
	e.unlock(lease)
}

// The release of a lapsed hold is kept back until a newer hold is in its place.
func lateUnlock(e *env) {
	a, b := e.client(), e.client()
	var ticket backend.Ticket
	a.tap.once(opEnqueue, func(ctx context.Context, c call) ([]backend.State, error) {
		ticket = c.tickets[0]
		return c.send(ctx)
	})
	old := e.lock(a.subject())
	a.tap.inject(opRemove, fail)
	a.silence()
	first := e.start(e.ctx, b.rival()).granted(e.lapse())
	e.unlock(first)
	newer := e.lock(b.subject())

	a.heal()
	e.is(e.release(old), dlock.ErrLost, "Unlock after a loss")
	a.remove(ticket) // dlock may have stopped retrying by now
	e.busy(b.rival())
	e.unlock(newer)
}

func releaseInOutage(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	waiter := b.queue(b.rival())
	removals := a.tap.count(opRemove)
	a.refuse()
	e.must(e.release(lease), "Unlock in an outage")
	waiter.blocked()
	a.heal()
	e.eventually(e.recovery(), "the release to be tried again", func() bool { return a.tap.count(opRemove) > removals })
	e.unlock(waiter.granted(prompt))
	a.works()
}

// The retry finds nothing, or the next holder, and must not call that a loss.
func releaseReplyLost(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	waiter := b.queue(b.rival())
	removals := a.tap.count(opRemove)
	a.tap.once(opRemove, func(ctx context.Context, c call) ([]backend.State, error) {
		if len(e.h.Addrs) == 0 {
			return loseReply(ctx, c)
		}
		a.proxy.LoseReply(0)
		return c.send(ctx)
	})
	e.unlock(lease)
	next := waiter.granted(e.lapse())
	e.eventually(e.recovery(), "the release to be confirmed", func() bool { return a.tap.count(opRemove) > removals })
	e.busy(b.subject())
	e.unlock(next)
}
