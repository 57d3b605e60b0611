package conformance

import (
	"context"
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

func acquireCases() []testCase {
	return slices.Concat(
		testCase{name: "LateRequest", run: lateRequest, lapses: true}.on(writer, reader),
		testCase{name: "LateRequestOnTheWire", run: lateRequestOnTheWire, lapses: true}.on(writer, reader),
		testCase{name: "CutOffWhileAcquiring", run: cutOffWhileAcquiring, lapses: true}.on(writer, reader),
		testCase{name: "ValidAfterLongWait", run: validAfterLongWait, lapses: true}.on(writer, reader),
		testCase{name: "LostReplyOnTheWire", run: lostReplyOnTheWire}.on(writer, reader),
		testCase{name: "LostReply", run: lostReply}.on(writer, reader),
		testCase{name: "LostReplyThenGiveUp", run: lostReplyThenGiveUp}.on(writer, reader),
		testCase{name: "EnqueueIsIdempotent", run: enqueueIsIdempotent}.on(writer, reader),
		testCase{name: "FailedAttemptsLeaveNothing", run: failedAttemptsLeaveNothing}.on(writer, reader),
		testCase{name: "CancelRacesGrant", run: cancelRacesGrant}.on(writer, reader),
	)
}

// A waiter's validity must be kept fresh, or its grant would be stale on arrival.
func validAfterLongWait(e *env) {
	a, b := e.client(), e.client()
	first := e.lock(a.rival())
	waiter := b.queue(b.subject())
	e.sleep(e.ttl() * 5 / 4)
	waiter.pending()
	e.unlock(first)
	lease := waiter.granted(prompt)
	e.renewed(lease)
	e.busy(a.rival())
	e.unlock(lease)
}

// The retry must find the first ticket, not queue behind it.
func lostReply(e *env) {
	a, b := e.client(), e.client()
	a.tap.once(opEnqueue, loseReply)
	lease := e.lock(a.subject())
	e.busy(b.rival())
	e.unlock(lease)

	first := e.lock(b.rival())
	a.tap.once(opEnqueue, loseReply)
	waiter := a.queue(a.subject())
	e.unlock(first)
	e.unlock(waiter.granted(prompt))
	e.free(b)
}

func lostReplyThenGiveUp(e *env) {
	a, b := e.client(), e.client()
	a.tap.inject(opEnqueue, loseReply)
	attempt := e.start(e.ctx, a.subject())
	e.eventually(prompt, "the request to be applied", func() bool { return a.tap.spoiled(opEnqueue) > 0 })
	attempt.giveUp()
	e.free(b)
}

// replies is how many of an acquisition's replies are spoiled, each in turn.
const replies = 3

func lostReplyOnTheWire(e *env) {
	e.needNetwork()
	a, b := e.client(), e.client()
	for skip := range replies {
		a.warm()
		lost := a.proxy.LoseReply(skip)
		lease := e.start(e.ctx, a.subject()).granted(e.recovery())
		a.heal()
		if skip == 0 && !closed(lost) {
			e.fatalf("the lock was granted with no reply through the proxy")
		}
		e.busy(b.rival())
		e.unlock(lease)
		a.warm() // the reset may have hit the release
		e.free(b)
		if !closed(lost) {
			return
		}
	}
}

// A client that vanishes between two steps of an acquisition must not leave an
// entry that never lapses.
func cutOffWhileAcquiring(e *env) {
	e.needNetwork()
	judge := e.client()
	e.together(replies, func(skip int) {
		p, name := e.client(), string(rune('a'+skip))
		p.warm()
		l := p.RWMutex(name).RLocker()
		if e.side.mode == backend.Write {
			l = p.Mutex(name)
		}
		cut := p.proxy.SilenceAtReply(skip)
		attempt := e.start(e.ctx, l)
		e.eventually(prompt, "a reply", func() bool { return closed(cut) || closed(attempt.done) })
		p.silence()
		e.start(e.ctx, judge.Mutex(name)).granted(e.lapse())
	})
}

func enqueueIsIdempotent(e *env) {
	judge := e.client()
	p, t := e.bare(), newTicket(e.side.mode)
	first, second := p.enqueue(t, backend.Held), p.enqueue(t, backend.Held)
	if first.Token != second.Token {
		e.fatalf("a repeated Enqueue changed the token from %d to %d", first.Token, second.Token)
	}
	p.remove(t)
	p.remove(t)

	lease := e.lock(judge.rival())
	t = newTicket(e.side.mode)
	p.enqueue(t, backend.Waiting)
	p.enqueue(t, backend.Waiting)
	p.remove(t)
	e.unlock(lease)
	e.free(judge)
}

func failedAttemptsLeaveNothing(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	e.busy(b.subject())
	e.start(e.ctx, b.subject(dlock.MaxWait(settle))).fails(tryTime+prompt, dlock.ErrBusy)
	b.queue(b.subject()).giveUp()
	e.unlock(lease)
	e.free(a)
}

func cancelRacesGrant(e *env) {
	a, b := e.client(), e.client()
	for round := range 8 {
		lease := e.lock(a.rival())
		waiter := b.queue(b.subject())
		time.AfterFunc(time.Duration(round*round)*100*time.Microsecond, waiter.cancel)
		e.unlock(lease)
		if e.await(waiter.done, prompt, "Lock to return"); waiter.err == nil {
			e.unlock(waiter.lease)
		} else {
			e.is(waiter.err, context.Canceled, "Lock")
		}
	}
	e.free(a)
}

// The late entry belongs to a client that is alive, so a shared lease or
// session would keep it for ever.
func lateRequest(e *env) {
	a, b := e.client(), e.client()
	late := make(chan call, 1)
	a.tap.inject(opEnqueue, func(_ context.Context, c call) ([]backend.State, error) {
		select {
		case late <- c:
		default:
		}
		return nil, errInjected
	})
	removals := a.tap.count(opRemove)
	attempt := e.start(e.ctx, a.subject())
	e.eventually(prompt, "a request", func() bool { return len(late) > 0 })
	attempt.giveUp()
	e.eventually(prompt, "the clean-up", func() bool { return a.tap.count(opRemove) > removals })

	ctx, cancel := context.WithTimeout(e.ctx, prompt)
	defer cancel()
	_, _ = (<-late).send(ctx) // a backend may refuse a ticket that it has removed
	a.heal()
	e.unlock(e.start(e.ctx, b.rival()).granted(e.lapse()))
	a.works()
}

func lateRequestOnTheWire(e *env) {
	e.needNetwork()
	a, b := e.client(), e.client()
	removals := a.tap.count(opRemove)
	e.eventually(e.recovery(), "a request during a silence", func() bool {
		a.silence()
		sent := a.proxy.Traffic().Requests
		attempt := e.start(e.ctx, a.subject())
		e.sleep(settle)
		attempt.giveUp()
		if a.proxy.Traffic().Requests > sent {
			return true
		}
		// The silence caught heartbeats on all its connections, and it hangs in a dial.
		a.heal()
		a.works()
		removals = a.tap.count(opRemove)
		return false
	})
	deliver := a.proxy.Strand()
	a.heal()
	e.eventually(e.recovery(), "the clean-up", func() bool { return a.tap.count(opRemove) > removals })

	deliver()
	e.unlock(e.start(e.ctx, b.rival()).granted(e.lapse()))
	a.works()
}
