package conformance

import (
	"slices"

	"github.com/dlock/dlock"
)

func reentryCases() []testCase {
	return slices.Concat(
		testCase{name: "IsExplicit", run: reentryIsExplicit}.only(writer),
		testCase{name: "EndsAtTheLastUnlock", run: reentryEndsAtTheLastUnlock}.on(writer, reader),
		testCase{name: "LossReachesAll", run: lossReachesAll, lapses: true}.only(writer),
	)
}

func reentryIsExplicit(e *env) {
	p := e.client()
	again := p.RWMutex(lockName, dlock.Reentrant())

	write := e.lock(p.writer())
	e.start(write.Context(), p.writer()).fails(prompt, dlock.ErrDeadlock)
	e.start(write.Context(), p.reader()).fails(prompt, dlock.ErrDeadlock)
	e.busy(again) // the context is what joins, not the client
	e.unlock(e.start(write.Context(), again.RLocker()).granted(prompt))
	e.unlock(e.start(write.Context(), p.Mutex("another")).granted(prompt))
	e.unlock(write)

	read := e.lock(p.reader())
	e.start(read.Context(), again).fails(prompt, dlock.ErrDeadlock)
	e.unlock(read)
}

// The join must not queue behind the waiter.
func reentryEndsAtTheLastUnlock(e *env) {
	a, b := e.client(), e.client()
	outer := e.lock(a.subject())
	waiter := b.queue(b.rival())
	inner := e.start(outer.Context(), a.subject(dlock.Reentrant())).granted(prompt)
	if inner.Token() != outer.Token() {
		e.fatalf("a joined hold has the token %d, and the first has %d", inner.Token(), outer.Token())
	}
	e.unlock(outer)
	waiter.blocked()
	e.unlock(inner)
	waiter.granted(prompt)
}

func lossReachesAll(e *env) {
	p := e.client()
	outer := e.lock(p.subject())
	inner := e.start(outer.Context(), p.subject(dlock.Reentrant())).granted(prompt)
	p.silence()
	e.await(inner.Context().Done(), e.lapse(), "the joined lease to end")
	e.lost(inner)
	e.lost(outer)
}
