package conformance

import (
	"slices"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

func breakCases() []testCase {
	return slices.Concat(
		testCase{name: "TellsTheHolderFirst", run: breakTellsTheHolderFirst, lapses: true}.on(writer, reader),
		testCase{name: "KeepsValidUntil", run: breakKeepsValidUntil, lapses: true}.only(writer),
		testCase{name: "WaitsOutACutOffHolder", run: breakWaitsOutACutOffHolder, lapses: true}.only(writer),
		testCase{name: "EndsEveryReader", run: breakEndsEveryReader, lapses: true}.only(reader),
		testCase{name: "ReachesAWaitingMulti", run: breakReachesAWaitingMulti, slow: true}.only(multi),
		testCase{name: "Forced", run: forceBreak}.on(writer, reader),
		testCase{name: "ByToken", run: breakByToken, lapses: true}.on(writer, reader),
		testCase{name: "SparesTheNextHolder", run: breakSparesTheNextHolder, lapses: true}.only(writer),
	)
}

func (p *peer) breakLock() {
	p.e.must(p.e.bounded(p.e.lapse(), "Break", func() error { return p.Break(p.e.ctx, lockName) }), "Break")
}

// The holder is stuck: it never unlocks.
func breakTellsTheHolderFirst(e *env) {
	e.widenGrace()
	operator, a := e.inspector(), e.client()
	old := e.lock(a.subject())
	waiter := operator.queue(operator.rival())
	broken := e.spawn(operator.breakLock)
	e.await(waiter.done, e.lapse(), "the lock to pass on")
	if old.Context().Err() == nil || waiter.at.Before(old.ValidUntil()) {
		e.fatalf("the lock passed on before the holder was told and had its grace period")
	}
	lease := waiter.granted(prompt)
	e.await(broken, prompt, "Break to return")
	e.lost(old)
	e.fenced(old.Token(), lease)
	e.is(e.release(old), dlock.ErrLost, "Unlock after Break")
	e.renewed(lease)
	e.unlock(lease)
}

// A holder that has read ValidUntil may have set a deadline by it.
func breakKeepsValidUntil(e *env) {
	operator, a := e.inspector(), e.client()
	old := e.lock(a.subject())
	waiter := operator.queue(operator.rival())
	until := old.ValidUntil()
	operator.breakLock()
	if waiter.succeeds(old, prompt); waiter.at.Before(until) {
		e.fatalf("the lock passed on %v before a ValidUntil that the holder had read", until.Sub(waiter.at))
	}
}

func breakWaitsOutACutOffHolder(e *env) {
	e.widenGrace()
	operator, a := e.inspector(), e.client()
	old := e.lock(a.subject())
	waiter := operator.queue(operator.rival())
	a.silence()
	broken := e.spawn(operator.breakLock)
	e.eventually(prompt, "Inspect to show the mark", func() bool {
		return old.Err() != nil || slices.ContainsFunc(operator.inspect(), func(entry dlock.Entry) bool { return entry.Broken && entry.Held })
	})
	lease := waiter.succeeds(old, e.lapse())
	e.await(broken, prompt, "Break to return")
	e.unlock(lease)
}

func breakEndsEveryReader(e *env) {
	operator, a := e.inspector(), e.client()
	operator.breakLock() // of a free lock
	leases := []*dlock.Lease{e.lock(a.reader()), e.lock(a.reader()), e.lock(operator.reader())}
	bystander := e.lock(a.Mutex("bystander"))
	operator.breakLock()
	for _, lease := range leases {
		e.lost(lease)
	}
	e.free(operator)
	e.unlock(bystander)
}

// No work runs under a name that a multi-lock has while it waits for another. It
// lets go at its next renewal, and asks again.
func breakReachesAWaitingMulti(e *env) {
	operator, a := e.inspector(), e.client()
	lease := e.lock(operator.rival())
	waiter := a.queue(a.subject())
	e.must(e.bounded(e.ttl()/3+prompt, "Break of a name that a waiting Multi has", func() error {
		return operator.Break(e.ctx, asideName)
	}), "Break")
	waiter.pending()
	e.unlock(lease)
	lease = waiter.granted(prompt)
	e.busy(operator.Mutex(asideName))
	e.unlock(lease)
}

func forceBreak(e *env) {
	operator, a := e.inspector(), e.client()
	old, bystander := e.lock(a.subject()), e.lock(a.Mutex("bystander"))
	operator.deafToRenewals()
	waiter := operator.queue(operator.rival())
	e.must(operator.ForceBreak(e.ctx, lockName), "ForceBreak")
	lease := waiter.granted(prompt)
	e.fenced(old.Token(), lease)
	a.told(old)
	e.busy(a.subject())
	e.unlock(lease)
	e.unlock(bystander)
}

// The holder changes between an operator's look and the act.
func breakSparesTheNextHolder(e *env) {
	operator := e.inspector()
	store := operator.tap.Backend.(backend.Inspector)
	first := e.lock(operator.subject())
	entries, err := store.Queue(e.ctx, lockName)
	if e.must(err, "Queue"); len(entries) != 1 {
		e.fatalf("Queue gives %d entries for one holder", len(entries))
	}
	e.unlock(first)
	lease := e.lock(operator.subject())
	e.must(store.Revoke(e.ctx, entries[0]), "Revoke of an entry that is gone")
	e.must(store.Evict(e.ctx, entries[0]), "Evict of an entry that is gone")
	e.renewed(lease)
	e.busy(operator.rival())
	e.unlock(lease)
}

// The operator saw a hold that has since ended, and then sees the present one.
func breakByToken(e *env) {
	e.settings.TokenOffset = 1 << 40 // an operator sees tokens with it, and the store without
	operator, a := e.inspector(), e.client()
	breakToken := func(token int64) {
		e.must(e.bounded(e.lapse(), "BreakToken", func() error { return operator.BreakToken(e.ctx, lockName, token) }), "BreakToken")
	}
	seen := func() int64 {
		entries := operator.inspect()
		if len(entries) != 1 {
			e.fatalf("Inspect gives %+v for one holder", entries)
		}
		return entries[0].Token
	}
	first := e.lock(a.subject())
	gone := seen()
	e.unlock(first)

	lease := e.lock(a.writer())
	breakToken(gone)
	e.must(operator.ForceBreakToken(e.ctx, lockName, gone), "ForceBreakToken")
	e.renewed(lease)
	e.unlock(lease)

	lease = e.lock(a.subject())
	breakToken(seen())
	e.lost(lease)
	e.free(operator)
}
