package conformance

import (
	"context"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
)

func wakeCases() []testCase {
	return slices.Concat(
		testCase{name: "WakesByNotification", run: wakesByNotification}.on(writer, reader),
		testCase{name: "ReleaseBeforeWait", run: releaseBeforeWait}.on(writer, reader),
		testCase{name: "LostWakeUp", run: lostWakeUp, lapses: true}.on(writer, reader),
		testCase{name: "WaiterIsReset", run: waiterIsReset}.on(writer, reader),
		testCase{name: "WaitingIsQuiet", run: waitingIsQuiet}.only(writer),
	)
}

// deafToRenewals leaves the peer with notifications alone: no renewal tells it
// that a waiter's turn has come.
func (p *peer) deafToRenewals() {
	p.tap.inject(opRenew, func(ctx context.Context, c call) ([]backend.State, error) {
		states, err := c.send(ctx)
		for i, s := range states {
			if s.Status == backend.Held && p.tap.statusOf(c.tickets[i]) != backend.Held {
				states[i] = backend.State{Status: backend.Waiting, Until: s.Until}
			}
		}
		return states, err
	})
}

func wakesByNotification(e *env) {
	a, b := e.client(), e.client()
	b.deafToRenewals()
	for range 3 {
		lease := e.lock(a.rival())
		waiter := b.queue(b.subject())
		waiter.blocked()
		e.unlock(lease)
		e.unlock(waiter.granted(prompt))
	}
}

// The release falls between Enqueue and Wait, before any watch that Wait sets.
func releaseBeforeWait(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	released := make(chan struct{})
	b.deafToRenewals()
	b.tap.once(opWait, func(ctx context.Context, c call) ([]backend.State, error) {
		select {
		case <-released:
		case <-ctx.Done():
		}
		return c.send(ctx)
	})
	waiter := b.queue(b.subject())
	e.unlock(lease)
	e.sleep(settle)
	close(released)
	waiter.granted(prompt)
}

func lostWakeUp(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	b.tap.inject(opWait, hang)
	waiter := b.queue(b.subject())
	e.unlock(lease)
	lease = waiter.granted(e.lapse())
	e.busy(a.rival())
	e.unlock(lease)
}

// The first notification is sent while the waiter has no connection. The second
// must arrive, with no help from renewals.
func waiterIsReset(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	waiter := b.queue(b.subject())
	waiter.blocked()
	b.refuse()
	e.unlock(lease)
	b.heal()
	e.unlock(waiter.granted(e.recovery()))
	b.notified(a)
}

// notified checks that notifications reach the peer, some time after a fault.
func (p *peer) notified(other *peer) {
	e := p.e
	lease := e.start(e.ctx, other.rival()).granted(e.recovery())
	p.deafToRenewals()
	waiter := p.queue(p.subject())
	waiter.blocked()
	e.unlock(lease)
	e.unlock(waiter.granted(e.lapse()))
	p.heal()
}

// The bound leaves room for heartbeats and for a slow poll, but not for a spin.
func waitingIsQuiet(e *env) {
	const perSecond = 40 // to each address
	a, b := e.client(), e.client()
	e.lock(a.rival())
	waiter := b.queue(b.subject())
	waiter.blocked()
	activity := func() int {
		return max(int(b.proxy.Traffic().Requests)/max(len(e.h.Addrs), 1), b.tap.count(opEnqueue))
	}
	began, before := time.Now(), activity()
	e.sleep(time.Second)
	if n, took := activity()-before, time.Since(began); float64(n) > perSecond*took.Seconds() {
		e.fatalf("a waiter made %d requests in %v while nothing changed", n, took)
	}
	waiter.pending()
}
