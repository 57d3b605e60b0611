package conformance

import (
	"slices"

	"github.com/dlock/dlock"
)

func closeCases() []testCase {
	return slices.Concat(
		testCase{name: "CloseSparesAWorkingHolder", run: closeSparesAWorkingHolder, lapses: true}.on(writer, reader),
		testCase{name: "CloseInSilence", run: closeInOutage((*peer).silence), lapses: true}.only(writer),
		testCase{name: "CloseInRefusal", run: closeInOutage((*peer).refuse), lapses: true}.only(writer),
		testCase{name: "CloseLetsHoldersUnlock", run: closeLetsHoldersUnlock}.on(writer, reader),
		testCase{name: "CloseWakesWaiters", run: closeWakesWaiters}.on(writer, reader),
		testCase{name: "CloseWhenIdle", run: closeWhenIdle}.only(writer),
	)
}

func (p *peer) close() error { return p.e.bounded(closeTime+prompt, "Close", p.Close) }

func closeWhenIdle(e *env) {
	p := e.client()
	e.must(p.close(), "Close")
	e.must(p.close(), "a second Close")
	e.start(e.ctx, p.subject()).fails(prompt, dlock.ErrClosed)
	_, err := e.try(e.ctx, p.subject())
	e.is(err, dlock.ErrClosed, "TryLock after Close")
}

func closeWakesWaiters(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	waiter := b.queue(b.subject())
	e.must(b.close(), "Close")
	waiter.fails(prompt, dlock.ErrClosed)
	e.unlock(lease)
	e.free(a)
}

func closeLetsHoldersUnlock(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	e.spawn(func() {
		e.await(lease.Context().Done(), prompt, "Close to end the lease's context")
		_ = lease.Unlock()
	})
	e.must(a.close(), "Close")
	e.free(b)
}

// To end a session or revoke a shared lease at Close would free the lock.
func closeSparesAWorkingHolder(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	waiter := b.queue(b.rival())
	e.renewed(lease)
	e.must(a.close(), "Close")
	waiter.succeeds(lease, e.lapse())
}

// The client holds, waits, asks and releases, all at once.
func closeInOutage(outage func(*peer)) func(*env) {
	return func(e *env) {
		a, b := e.client(), e.client()
		held, released := e.lock(a.writer()), e.lock(a.Mutex("released"))
		waiter := a.queue(a.reader())
		outage(a)
		asker := e.start(e.ctx, a.Mutex("asked"))
		e.spawn(func() { _ = e.release(released) })
		asker.blocked()

		_ = a.close() // it may report the outage
		waiter.fails(prompt, dlock.ErrClosed)
		asker.fails(prompt, dlock.ErrClosed)
		e.lost(held)
		e.subsides("connections of a closed client", 0, func() int { return a.proxy.Traffic().Conns })
		for _, name := range []string{lockName, "released", "asked"} {
			e.start(e.ctx, b.Mutex(name)).granted(e.lapse())
		}
	}
}
