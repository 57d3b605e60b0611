package conformance

import (
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

func lossCases() []testCase {
	return slices.Concat(
		testCase{name: "FrozenHolder", run: frozenHolder, lapses: true}.on(writer, reader),
		testCase{name: "CutOffHolder", run: cutOffHolder, lapses: true}.on(writer, reader),
		testCase{name: "CutOffAfterWaiting", run: cutOffAfterWaiting, lapses: true}.only(writer),
		testCase{name: "GraceIsTheHolders", run: graceIsTheHolders, lapses: true}.on(writer, reader),
		testCase{name: "ValidityCountsFromSend", run: validityCountsFromSend}.only(writer),
		testCase{name: "DeletedHolder", run: deletedHolder}.on(writer, reader),
		testCase{name: "DeletedWaiter", run: deletedWaiter}.only(writer),
	)
}

// widenGrace leaves room for a late timer between a loss and the next grant.
func (e *env) widenGrace() { e.settings.Grace = e.settings.TTL / 5 }

func cutOffHolder(e *env) {
	e.widenGrace()
	a, b := e.client(), e.client()
	old := e.lock(a.subject())
	waiter := b.queue(b.rival())
	e.renewed(old)
	a.silence()
	lease := waiter.succeeds(old, e.lapse())
	if e.side.mode != backend.Permit {
		e.fenced(old.Token(), lease)
	}

	// All that the old holder sent meanwhile arrives now, and must change nothing.
	a.heal()
	a.warm()
	e.lost(old)
	e.busy(a.subject())
	e.is(e.release(old), dlock.ErrLost, "Unlock after a loss")
	e.unlock(lease)
	a.works()
}

// A grant that is handed over rests on the waiter's last renewal, not on the
// moment of the grant.
func cutOffAfterWaiting(e *env) {
	e.widenGrace()
	a, b := e.client(), e.client()
	first := e.lock(b.rival())
	waiter := a.queue(a.subject())
	beats := a.tap.count(opRenew)
	e.eventually(e.lapse(), "a renewal", func() bool { return a.tap.count(opRenew) > beats })
	e.sleep(e.ttl() / 5)
	e.unlock(first)
	old := waiter.granted(prompt)
	a.silence()
	e.start(e.ctx, b.rival()).succeeds(old, e.lapse())
}

// Only renewals fail, so an eager clean-up would get through.
func graceIsTheHolders(e *env) {
	e.widenGrace()
	a, b := e.client(), e.client()
	old := e.lock(a.subject())
	waiter := b.queue(b.rival())
	a.tap.inject(opRenew, fail)
	waiter.succeeds(old, e.lapse())
}

// When replies take a known time, no confirmation can be fresher than that. Load
// only makes them older, so the bound is exact.
func validityCountsFromSend(e *env) {
	e.needNetwork()
	p := e.client()
	delay := e.ttl() / 40
	p.proxy.Delay(0, delay)
	e.sleep(2 * delay) // for replies that were already on their way

	watch := observe(func(states []backend.State) {
		for _, s := range states {
			if left := time.Until(s.Until); left > e.ttl()-delay {
				e.errorf("a reply that took %v confirms a lease of %v for %v more: Until must count from when the request was sent", delay, e.ttl(), left)
			}
		}
	})
	p.tap.inject(opEnqueue, watch)
	p.tap.inject(opRenew, watch)
	e.renewed(e.start(e.ctx, p.subject()).granted(e.lapse()))
}

// told checks that a holder learns in one renewal period that its entry is gone.
func (p *peer) told(lease *dlock.Lease) {
	e := p.e
	p.tap.inject(opRenew, observe(func(states []backend.State) {
		if len(states) > 0 && !slices.ContainsFunc(states, func(s backend.State) bool { return s.Status != backend.Held }) {
			e.errorf("Renew reported Held for an entry that had been deleted")
		}
	}))
	e.await(lease.Context().Done(), e.ttl()/3+prompt, "the holder to notice that its entry is gone")
	p.heal()
	e.lost(lease)
	e.is(e.release(lease), dlock.ErrLost, "Unlock after a loss")
}

func deletedHolder(e *env) {
	e.needHook(e.h.Delete != nil, "Delete")
	a, b := e.client(), e.client()
	old := e.lock(a.subject())
	e.must(e.h.Delete(e.ctx, *e.settings.Prefix, lockName), "the Delete hook")
	a.told(old)
	if lease := e.lock(b.rival()); e.side.mode != backend.Permit {
		e.fenced(old.Token(), lease)
	}
}

// A waiter whose entry is gone must queue again, not take that for a grant.
func deletedWaiter(e *env) {
	e.needHook(e.h.Delete != nil, "Delete")
	a, b := e.client(), e.client()
	old := e.lock(a.rival())
	waiter := b.queue(b.subject())
	e.must(e.h.Delete(e.ctx, *e.settings.Prefix, lockName), "the Delete hook")
	e.await(old.Context().Done(), e.lapse(), "the holder to notice that its entry is gone")
	_ = e.release(old)

	// A hook that deletes entries one by one may have hit the waiter's new one.
	lease := waiter.granted(e.lapse())
	if _, err := e.try(e.ctx, a.rival()); err == nil {
		e.await(lease.Context().Done(), e.ttl()/3+prompt, "a holder with no entry to be told")
	} else {
		e.is(err, dlock.ErrBusy, "TryLock")
	}
}

func frozenHolder(e *env) {
	e.needFreezing()
	p, child := e.client(), e.process()
	token := child.lock()
	waiter := p.queue(p.rival())
	e.must(child.cmd.Process.Signal(freezeSignal), "freezing a child process")
	lease := waiter.granted(e.lapse())
	e.fenced(token, lease)

	child.send(message{Verb: verbErr}) // the first thing that it sees on waking
	e.must(child.cmd.Process.Signal(thawSignal), "thawing a child process")
	child.reply(verbErr, lostText, prompt)
	child.expect(message{Verb: verbUnlock}, lostText, unlockTime+prompt)
	e.renewed(lease)
	e.unlock(lease)
	child.lock()
}
